"""Random native configs. Most keep to the features of one Fast-LLM era, so that every writer is reached."""

ERAS = ("0.2", "0.3", "0.4", "any")


def random_config(rng, era=None):
    era = era or rng.choice(ERAS)
    new = era in ("0.4", "any")

    def flip(chance=0.5):
        return rng.random() < chance

    def biases(*layers):
        switches = {layer: {"bias": {"enabled": flip()}} for layer in layers if flip(0.3)}
        return {"add_linear_biases": flip(), **switches}

    def norm():
        return {
            "type": rng.choice(["rms_norm", "layer_norm"]),
            "epsilon": rng.choice([1e-5, 0.01]),
            "zero_centered": flip(0.3),
        }

    def rotary():
        scaled = {"theta": 300.0, "scale_factor": 3.0, "original_context_length": 16}
        choices = [
            {"type": "none"},
            {"type": "default", "theta": 70.0},
            {"type": "llama3", **scaled},
            {"type": "yarn", **scaled},
        ]
        return rng.choice(choices + [{"type": "proportional", "partial_rotary_factor": 0.5}] * new)

    shared = {"rotary": rotary(), "window_size": rng.choice([None, 5])}

    def mixer(kind):
        convolution = {"kernel_size": rng.randint(2, 4), **({"bias": {"enabled": flip()}} if flip(0.3) else {})}
        ssm = {"type": kind, "d_inner": 24, "state_size": 4, "convolution_layer": convolution}
        if kind == "attention":
            own = {"rotary": rotary(), "window_size": rng.choice([None, 3, 7]), "shared_key_value": flip(0.2)}
            own |= {name: norm() for name in ("query_norm", "key_norm", "value_norm") if flip(0.2)}
            sizes = {"heads": 4, "head_groups": rng.choice([1, 2, 4]), "head_size": 8}
            scale = rng.choice([{}, {"softmax_scale_power": 0.3}, {"softmax_scale": 0.2}])
            layers = biases("query_layer", "key_layer", "value_layer", "dense_layer")
            return {"type": kind, **sizes, **scale, **layers, **(own if new else shared)}
        if kind == "mamba":
            return {**ssm, "dt_rank": 3, **biases("x_layer", "z_layer", "dt_layer", "output_layer")}
        if kind == "mamba_2":
            layers = biases("z_layer", "b_layer", "dt_layer", "dt_input_layer", "output_layer")
            return {**ssm, "d_xb": 8, "dt_rank": 3, "repeat_kv_before_conv": flip(), **layers}
        if kind == "discrete_mamba_2":
            return {**ssm, "n_qk_heads": 2, "n_v_heads": 4, "chunk_size": 8, **biases("z_layer", "c_layer", "a_layer")}
        if kind == "ssd":
            return {**ssm, "head_size": 6, "head_groups": 2, **biases("dt_layer")}
        if kind == "stochastic":
            return {"type": kind, "mixers": {"b": mixer("attention"), "a": mixer("mamba_2")}}
        sizes = (
            {"key_heads": 2, "value_heads": 4, "key_head_dim": 6, "value_head_dim": 5}
            if kind == "gdn"
            else {"heads": 2, "head_dim": 6}
        )
        return {"type": kind, "convolution_layer": convolution, "add_linear_biases": flip(0.3), **sizes}

    def mlp():
        common = {
            "intermediate_size": rng.choice([10, 14]),
            "gated": flip(),
            "activation": rng.choice(["silu", "gelu", "squared_relu"]),
        }
        dense = {**common, **biases("layer_1", "layer_2")}
        routed = {
            **common,
            "type": "moe",
            "experts": 4,
            "experts_per_token": rng.randint(1, 2),
            "routing": rng.choice(["aux_loss", "sinkhorn"]),
        }
        newer = [
            {**routed, "shared_experts": 1},
            {"type": "hybrid_moe", "dense": dense, "routed": routed},
            {**dense, "post_norm": norm()},
        ]
        return rng.choice([dense, dense, routed] + newer * new)

    def block(kind, feed_forward, normalization):
        made = {"mixer": mixer(kind), "mlp": feed_forward, "normalization": normalization, "share_weights": flip(0.2)}
        made |= {"lr_scale": rng.choice([1.0, 1.0, 0.5, 0.0]), "residual_scale": rng.choice([1.0, 1.0, 0.7])}
        if new:
            made |= {"output_scale": {"enabled": flip(0.2)}, "post_mixer_normalization": norm() if flip(0.2) else None}
        if era != "0.2" and flip(0.2):
            del made[rng.choice(["mixer", "mlp"])]
        return made

    final = norm()
    if era == "0.2":
        one_mlp = mlp()
        blocks = {kind: block(kind, one_mlp, final) for kind in ("attention", rng.choice(["mamba", "mamba_2"]))}
    else:
        kinds = {"0.3": ["mamba", "discrete_mamba_2"], "0.4": ["gdn", "kda", "stochastic"]}
        choices = ["attention", "mamba_2", *kinds.get(era, ["ssd", *kinds["0.3"], *kinds["0.4"]])]
        blocks = {f"block {n}.x": block(rng.choice(choices), mlp(), norm()) for n in range(rng.randint(1, 3))}
    pattern = rng.sample(list(blocks), len(blocks))
    depth = rng.randint(len(pattern), 4)
    return {
        "hidden_size": 16,
        "init_std": rng.choice([None, 0.2]),
        "embeddings": {
            "vocab_size": 48,
            "position_embeddings": {"enabled": flip(0.3)},
            "num_position_embeddings": 32,
            "embedding_scale": rng.choice([1.0, 1.0, 1.7]),
        },
        "tied_embedding_weight": flip(),
        "blocks": blocks,
        "block_pattern": pattern,
        "num_blocks": depth,
        "prediction_blocks": [pattern[(depth - 1) % len(pattern)]] * rng.choice([0, 0, 2]),
        "head": {"normalization": final, "logits_scale_factor": rng.choice([1.0, 0.6])},
    }
