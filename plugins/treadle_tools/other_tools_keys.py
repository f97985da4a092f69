"""What NeMo's, Megatron's and transformers' settings are called here. docs/migrating.md has all."""

_ADVICE = {
    "max_steps train_iters": "train.steps",
    "max_epochs num_train_epochs": "train.epochs",
    "encoder_seq_length seq_length max_seq_length max_length": "train.seq_len",
    "global_batch_size batch_size": "train.global_batch",
    "gradient_accumulation_steps": "train.global_batch, from which accumulation follows",
    "micro_batch_size": "train.micro_batch",
    "per_device_train_batch_size": "train.micro_batch, with train.global_batch for a whole step",
    "seed": "run.seed",
    "num_layers num_hidden_layers": "model.layers",
    "hidden_size": "model.width",
    "ffn_hidden_size intermediate_size": "model.ffn",
    "num_attention_heads": "model.heads",
    "num_query_groups num_key_value_heads": "model.kv_heads",
    "max_position_embeddings": "model.positions",
    "init_method_std initializer_range": "model.init_std",
    "hidden_dropout attention_dropout": "model.dropout",
    "model_name_or_path": "model.pretrained",
    "lr learning_rate": "optimizer.lr",
    "betas adam_beta1 adam_beta2": "optimizer.betas",
    "weight_decay": "optimizer.weight_decay",
    "gradient_clip_val clip_grad max_grad_norm": "train.clip",
    "sched.name lr_decay_style lr_scheduler_type": "schedule=cosine, linear, wsd or constant",
    "warmup_steps lr_warmup_iters lr_warmup_fraction warmup_ratio": "schedule.warmup",
    "min_lr lr_scheduler_kwargs": "schedule.floor, which is a share of the peak and not a rate",
    "constant_steps lr_decay_iters": "schedule.hold",
    "data_prefix data_path": "data=megatron with data.paths",
    "splits_string split": "data.split",
    "vocab_file merge_file": "tokenizer=hf with tokenizer.path",
    "reset_attention_mask reset_position_ids": "objective.mask_documents",
    "mlm_probability": "objective.rate",
    "devices gpus num_gpus nproc_per_node": "launcher.devices",
    "num_nodes": "launcher.nodes",
    "tensor_model_parallel_size sequence_parallel": "strategy.tp",
    "context_parallel_size": "strategy.cp",
    "parallelism_config": "strategy.tp or strategy.cp",
    "fsdp deepspeed distributed_fused_adam use_distributed_optimizer": "strategy=fsdp2",
    "fsdp_sharding_strategy fsdp_config": "strategy.replicas",
    "activations_checkpoint_granularity recompute_granularity": "train.recompute",
    "gradient_checkpointing": "train.recompute",
    "precision bf16 fp8 fp8_format": "train.precision",
    "torch_compile": "train.compile",
    "explicit_log_dir save output_dir": "run.dir",
    "resume_if_exists": "the same command again",
    "load resume_from_checkpoint": "the same command again, or run.parent for another run",
    "log_every_n_steps log_interval logging_steps": "train.log_every",
    "val_check_interval eval_interval eval_steps": "train.eval_every",
    "limit_val_batches eval_iters": "train.eval_tokens, which counts tokens and not batches",
    "save_interval save_steps": "callbacks.checkpoint.every",
    "save_total_limit": "callbacks.checkpoint.keep_last",
    "save_top_k": "callbacks.checkpoint.keep_best",
    "monitor metric_for_best_model": "callbacks.checkpoint.metric",
    "wandb_logger_kwargs.project wandb_project": "callbacks.wandb.project",
    "tensorboard_dir": "+callbacks.tensorboard=tensorboard",
    "report_to": "callbacks.wandb.project, or +callbacks.tensorboard=tensorboard",
}


def translate(key: str) -> str:
    """A sentence that gives Treadle's key for another tool's, under any prefix. Or nothing."""
    dotted = "." + key.lstrip("-").replace("-", "_")
    for names, advice in _ADVICE.items():
        if advice != key and any(dotted.endswith(f".{name}") for name in names.split()):
            return f"In Treadle, use {advice}."
    return ""
