"""A config describes a model and lists its tensors. Torch and NumPy are imported late, to keep start-up quick."""

from blockport.model.config.attention import AttentionConfig
from blockport.model.config.base import TrainingOnly
from blockport.model.config.block import BlockConfig
from blockport.model.config.delta import GatedDeltaNetConfig, KimiDeltaAttentionConfig
from blockport.model.config.gated_convolution import GatedConvolutionConfig
from blockport.model.config.input_block import InputBlockConfig
from blockport.model.config.latent_attention import LatentAttentionConfig
from blockport.model.config.linear import AffineLinearConfig, CausalConv1dConfig, LinearConfig
from blockport.model.config.mixer import MixerConfig, ParallelMixerConfig, StochasticMixerConfig
from blockport.model.config.mlp import HybridMoEConfig, MLPConfig, MoEConfig
from blockport.model.config.model import EmbeddingsConfig, HeadConfig, ModelConfig
from blockport.model.config.parameter import OptionalParameterConfig, ParameterConfig
from blockport.model.config.section import Defaults
from blockport.model.config.ssm import DiscreteMamba2Config, Mamba2Config, MambaConfig, SSDConfig
from blockport.model.config.vision import VisionEncoderConfig

__all__ = [
    "AffineLinearConfig",
    "AttentionConfig",
    "BlockConfig",
    "CausalConv1dConfig",
    "Defaults",
    "DiscreteMamba2Config",
    "EmbeddingsConfig",
    "GatedConvolutionConfig",
    "GatedDeltaNetConfig",
    "HeadConfig",
    "HybridMoEConfig",
    "InputBlockConfig",
    "KimiDeltaAttentionConfig",
    "LatentAttentionConfig",
    "LinearConfig",
    "MLPConfig",
    "Mamba2Config",
    "MambaConfig",
    "MixerConfig",
    "MoEConfig",
    "ModelConfig",
    "OptionalParameterConfig",
    "ParallelMixerConfig",
    "ParameterConfig",
    "SSDConfig",
    "StochasticMixerConfig",
    "TrainingOnly",
    "VisionEncoderConfig",
]
