config:
  base_model:
    decoder:
      block:
        mixer:
          add_linear_biases: true
          head_groups: 2
          head_size: 16
          heads: 2
          rotary:
            theta: 100.0
            type: default
          type: attention
        mlp:
          activation: relu
          add_linear_biases: true
          gated: false
          intermediate_size: 36
          type: mlp
        normalization:
          epsilon: 1.0e-05
          type: rms_norm
        type: decoder
      num_blocks: 2
      type: fixed
    embeddings:
      vocab_size: 64
    head:
      normalization:
        epsilon: 0.01
        type: layer_norm
      type: language_model_head
    hidden_size: 40
    image_token_index: 10
    peft:
      type: none
    tied_embedding_weight: true
    vision_encoder:
      adapter:
        add_linear_biases: false
        gated: true
        intermediate_size: 14
        type: mlp
      embeddings:
        normalization:
          epsilon: 1.0e-05
          type: rms_norm
        patch_embeddings:
          bias:
            enabled: true
        patch_height: 2
        patch_width: 8
      encoder:
        blocks:
          x:
            mixer:
              add_linear_biases: true
              causal: false
              cross_document_attention: false
              head_groups: 2
              head_size: 8
              heads: 2
              rotary:
                theta: 10000.0
                triton: false
                type: default_2d
              type: attention
            mlp:
              activation: silu
              add_linear_biases: false
              gated: true
              intermediate_size: 36
              type: mlp
            normalization:
              epsilon: 0.01
              type: rms_norm
            type: decoder
          y:
            mixer:
              add_linear_biases: false
              causal: false
              cross_document_attention: false
              head_groups: 2
              head_size: 12
              heads: 2
              rotary:
                theta: 100.0
                triton: false
                type: default_2d
              type: attention
            mlp:
              activation: gelu
              add_linear_biases: false
              gated: true
              intermediate_size: 36
              type: mlp
            normalization:
              epsilon: 0.01
              type: rms_norm
            type: decoder
        num_blocks: 3
        pattern:
        - y
        - x
        type: pattern
      hidden_size: 20
  distributed:
    local_world_size: 1
    rank: 0
    world_size: 1
  multi_stage:
    layers_per_stage: 2.0
  type: multimodal
fast_llm_version: 0.3.0
format: fast_llm
metadata:
  state_index:
    decoder.0.mixer.dense.bias/weights: model_0.safetensors
    decoder.0.mixer.dense.weight/weights: model_0.safetensors
    decoder.0.mixer.key_value.bias/weights: model_0.safetensors
    decoder.0.mixer.key_value.weight/weights: model_0.safetensors
    decoder.0.mixer.query.bias/weights: model_0.safetensors
    decoder.0.mixer.query.weight/weights: model_0.safetensors
    decoder.0.mlp.layer_1.bias/weights: model_0.safetensors
    decoder.0.mlp.layer_1.weight/weights: model_0.safetensors
    decoder.0.mlp.layer_2.bias/weights: model_0.safetensors
    decoder.0.mlp.layer_2.weight/weights: model_0.safetensors
    decoder.0.norm_1.weight/weights: model_0.safetensors
    decoder.0.norm_2.weight/weights: model_0.safetensors
    decoder.1.mixer.dense.bias/weights: model_0.safetensors
    decoder.1.mixer.dense.weight/weights: model_0.safetensors
    decoder.1.mixer.key_value.bias/weights: model_0.safetensors
    decoder.1.mixer.key_value.weight/weights: model_0.safetensors
    decoder.1.mixer.query.bias/weights: model_0.safetensors
    decoder.1.mixer.query.weight/weights: model_0.safetensors
    decoder.1.mlp.layer_1.bias/weights: model_0.safetensors
    decoder.1.mlp.layer_1.weight/weights: model_0.safetensors
    decoder.1.mlp.layer_2.bias/weights: model_0.safetensors
    decoder.1.mlp.layer_2.weight/weights: model_0.safetensors
    decoder.1.norm_1.weight/weights: model_0.safetensors
    decoder.1.norm_2.weight/weights: model_0.safetensors
    embeddings.word_embeddings_weight/weights: model_0.safetensors
    head.final_norm.bias/weights: model_0.safetensors
    head.final_norm.weight/weights: model_0.safetensors
    vision_encoder.adapter.layer_1.weight/weights: model_0.safetensors
    vision_encoder.adapter.layer_2.weight/weights: model_0.safetensors
    vision_encoder.embeddings.normalization.weight/weights: model_0.safetensors
    vision_encoder.embeddings.patch_embeddings.bias/weights: model_0.safetensors
    vision_encoder.embeddings.patch_embeddings.weight/weights: model_0.safetensors
    vision_encoder.encoder.0.mixer.dense.weight/weights: model_0.safetensors
    vision_encoder.encoder.0.mixer.key_value.weight/weights: model_0.safetensors
    vision_encoder.encoder.0.mixer.query.weight/weights: model_0.safetensors
    vision_encoder.encoder.0.mlp.layer_1.weight/weights: model_0.safetensors
    vision_encoder.encoder.0.mlp.layer_2.weight/weights: model_0.safetensors
    vision_encoder.encoder.0.norm_1.weight/weights: model_0.safetensors
    vision_encoder.encoder.0.norm_2.weight/weights: model_0.safetensors
    vision_encoder.encoder.1.mixer.dense.bias/weights: model_0.safetensors
    vision_encoder.encoder.1.mixer.dense.weight/weights: model_0.safetensors
    vision_encoder.encoder.1.mixer.key_value.bias/weights: model_0.safetensors
    vision_encoder.encoder.1.mixer.key_value.weight/weights: model_0.safetensors
    vision_encoder.encoder.1.mixer.query.bias/weights: model_0.safetensors
    vision_encoder.encoder.1.mixer.query.weight/weights: model_0.safetensors
    vision_encoder.encoder.1.mlp.layer_1.weight/weights: model_0.safetensors
    vision_encoder.encoder.1.mlp.layer_2.weight/weights: model_0.safetensors
    vision_encoder.encoder.1.norm_1.weight/weights: model_0.safetensors
    vision_encoder.encoder.1.norm_2.weight/weights: model_0.safetensors
    vision_encoder.encoder.2.mixer.dense.weight/weights: model_0.safetensors
    vision_encoder.encoder.2.mixer.key_value.weight/weights: model_0.safetensors
    vision_encoder.encoder.2.mixer.query.weight/weights: model_0.safetensors
    vision_encoder.encoder.2.mlp.layer_1.weight/weights: model_0.safetensors
    vision_encoder.encoder.2.mlp.layer_2.weight/weights: model_0.safetensors
    vision_encoder.encoder.2.norm_1.weight/weights: model_0.safetensors
    vision_encoder.encoder.2.norm_2.weight/weights: model_0.safetensors
model: multimodal
shards:
- weights
