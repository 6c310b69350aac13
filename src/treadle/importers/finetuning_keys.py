"""The keys of transformers' `TrainingArguments`, and of the scripts that are built on them."""

from dataclasses import replace

from treadle.importers.rules import (
    KERNELS,
    LAYOUT,
    LOADER,
    LOGS,
    ORDER,
    OUTPUT,
    SAVING,
    SCORING,
    Rules,
    anything,
    copy,
    count,
    each,
    flag,
    idle,
    number,
    objective,
    only,
    parts,
    positive,
    read,
    text,
    whole,
)

FLOAT8_OPERANDS = ("input", "weight", "grad_output")
PROFILER_OPTIONS = {
    "wait_steps": ("wait", whole),
    "warmup_steps": ("warmup", whole),
    "active_steps": ("active", count),
    "repeat": ("repeat", count),
    "record_shapes": ("shapes", flag),
    "profile_memory": ("memory", flag),
    "with_stack": ("stack", flag),
    "with_flops": ("flops", flag),
}
MATRICES = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
_NO_FLOAT8 = "fp8 is off"
_NO_LORA = "LoRA is off"
_NO_EVAL = "that evaluation is off"
_NOT_HUB = "the data is not a hub dataset"
_ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "adamw_torch_xla")
_NOT_4BIT = "the base model is not quantized"

_TRAINING_ARGUMENTS: Rules = {
    "seed": copy(whole, "seed", 42),
    "per_device_train_batch_size": read(count, 8),
    "per_gpu_train_batch_size": read(count),
    "gradient_accumulation_steps": read(count, 1),
    "max_steps": read(whole, -1, "the epochs give the length"),
    "num_train_epochs": read(positive, 3, "max_steps takes precedence"),
    "learning_rate": copy(number, "optimizer.lr", 5e-5),
    "adam_beta1": copy(number, "optimizer.beta1", 0.9),
    "adam_beta2": copy(number, "optimizer.beta2", 0.999),
    "adam_epsilon": copy(positive, "optimizer.eps", 1e-8),
    "weight_decay": copy(number, "optimizer.weight_decay", 0.0),
    "max_grad_norm": read(number, 1.0, "nothing is clipped"),
    "optim": only(text, *_ADAMW, reason="the optimizer is AdamW, with fp32 moments"),
    "optim_args": only(anything, reason="AdamW has no further options"),
    "optim_target_modules": only(anything, reason="one optimizer serves all layers"),
    "adafactor": only(flag, False, reason="the optimizer is AdamW"),
    "lr_scheduler_type": read(text, "linear"),
    "lr_scheduler_kwargs.min_lr": read(number),
    "lr_scheduler_kwargs.min_lr_rate": read(number),
    "lr_scheduler_kwargs.num_cycles": read(positive, 0.5),
    "warmup_steps": read(number, 0, "the warm-up does not come from it"),
    "warmup_ratio": read(number, 0, "the warm-up does not come from it"),
    "label_smoothing_factor": objective(number, 0, reason="labels are not smoothed"),
    "neftune_noise_alpha": only(number, 0, reason="no noise is added to the embeddings"),
    "auto_find_batch_size": only(flag, False, reason="the batch is fixed; micro-batches adapt"),
    "group_by_length": only(flag, False, reason="batches are drawn at random"),
    "train_sampling_strategy": only(text, "random", reason="batches are drawn at random"),
    "resume_from_checkpoint": read(text, unused="a run always continues from its own checkpoint"),
    "bf16": read(flag, False),
    "fp16": only(flag, False, reason="matmuls are bf16 or fp32"),
    "tf32": copy(flag, "train.tf32"),
    "gradient_checkpointing": read(flag, False),
    "activation_checkpointing": read(flag, False),
    "torch_compile": copy(flag, "train.compile", False),
    "use_cpu": read(flag, False),
    "no_cuda": read(flag, False),
    "fsdp": read(anything, unused=LAYOUT),
    "deepspeed": only(
        anything, reason="DeepSpeed's file, which may set the optimizer, is not read"
    ),
    "save_strategy": read(text, "steps", SAVING),
    "save_steps": read(positive, 500, SAVING),
    "save_total_limit": read(whole, unused=SAVING),
    "eval_strategy": read(text, unused=SCORING),
    "evaluation_strategy": read(text, "no", SCORING),
    "eval_steps": read(positive, unused=SCORING),
    "load_best_model_at_end": read(flag, False),
    "metric_for_best_model": read(text, "loss", "the final model is the last one"),
    "logging_steps": read(positive, 500, LOGS),
    "report_to": read(each(text), [], LOGS),
    "run_name": read(text, unused=LOGS),
    **idle(
        "the loss is always the mean over all devices' targets", "average_tokens_across_devices"
    ),
    **idle(ORDER, "data_seed dataloader_drop_last ignore_data_skip length_column_name"),
    **idle(OUTPUT, "output_dir overwrite_output_dir logging_dir"),
    **idle(
        KERNELS,
        "torch_compile_backend torch_compile_mode torchdynamo use_liger_kernel liger_kernel_config "
        "use_ipex full_determinism half_precision_backend fp16_backend fp16_opt_level use_cache "
        "gradient_checkpointing_kwargs activation_checkpointing_kwargs torch_empty_cache_steps",
    ),
    **parts("gradient_checkpointing_kwargs.* fsdp_config.* accelerator_config.*"),
    **idle(
        LAYOUT,
        "fsdp_config fsdp_min_num_params fsdp_transformer_layer_cls_to_wrap accelerator_config "
        "parallelism_config local_rank tp_size tpu_num_cores tpu_metrics_debug mp_parameters "
        "use_mps_device ray_scope dispatch_batches split_batches _n_gpu",
    ),
    **idle(
        LAYOUT,
        "find_unused_parameters bucket_cap_mb broadcast_buffers static_graph backend timeout",
        "ddp_",
    ),
    **idle(
        LOADER,
        "num_workers pin_memory persistent_workers prefetch_factor multiprocessing_context "
        "in_order",
        "dataloader_",
    ),
    **idle("treadle finds the columns itself", "remove_unused_columns label_names past_index"),
    **idle(
        SCORING,
        "do_eval do_predict per_device_eval_batch_size per_gpu_eval_batch_size eval_delay "
        "eval_accumulation_steps eval_on_start eval_do_concat_batches eval_use_gather_object "
        "prediction_loss_only batch_eval_metrics include_for_metrics include_inputs_for_metrics "
        "bf16_full_eval fp16_full_eval jit_mode_eval use_legacy_prediction_loop greater_is_better",
    ),
    **idle(
        SAVING,
        "save_only_model save_on_each_node save_safetensors enable_jit_checkpoint "
        "restore_callback_states_from_checkpoint",
    ),
    **idle(
        LOGS,
        "logging_strategy logging_first_step logging_nan_inf_filter log_level log_level_replica "
        "log_on_each_node disable_tqdm debug skip_memory_metrics include_num_input_tokens_seen "
        "include_tokens_per_second project trackio_space_id trackio_bucket_id "
        "trackio_static_space_id",
    ),
    **idle("only a script reads it", "do_train"),
    **idle(
        "treadle uploads nothing",
        "push_to_hub push_to_hub_model_id push_to_hub_organization push_to_hub_token hub_token "
        "hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision",
    ),
}

# What the example scripts of both transformers and TRL put beside the arguments.
_SCRIPT_ARGUMENTS: Rules = {
    "model_name_or_path": read(text),
    "model_revision": read(text, unused="the model is not on the hub"),
    "trust_remote_code": read(flag, False, "treadle never runs code that comes with a model"),
    "torch_dtype": read(text, unused="trained weights are kept in fp32"),
    "dtype": read(text, unused="trained weights are kept in fp32"),
    "dataset_name": read(text),
    "dataset_config": read(text, unused=_NOT_HUB),
    "load_in_4bit": read(flag, False),
    "load_in_8bit": only(flag, False, reason="a quantized base model has four bits"),
    "bnb_4bit_quant_type": read(text, "nf4", _NOT_4BIT),
    **idle("it changes only how NF4 is stored", "use_bnb_nested_quant bnb_4bit_quant_storage"),
    "stage": objective(text, "sft", "pt"),  # LLaMA-Factory's.
    "rl": objective(anything, False),  # Axolotl's.
    **idle(KERNELS, "attn_implementation"),
}

TRANSFORMERS_SCRIPTS: Rules = {
    "tokenizer_name": read(text),
    "dataset_config_name": read(text, unused=_NOT_HUB),
    "train_file": read(text),
    "validation_file": read(text),
    "max_train_samples": read(count),
    "block_size": copy(count, "data.seq_len"),
    **idle(LOADER, "preprocessing_num_workers"),
}

TRL_ONLY: Rules = {
    "dataset_train_split": read(text, unused=_NOT_HUB),
    "dataset_test_split": read(text, unused=_NO_EVAL),
    "dataset_text_field": only(text, "text", reason="a source's `field` names its column"),
    "max_length": copy(count, "data.seq_len"),
    "max_seq_length": copy(count, "data.seq_len"),
    "truncation_mode": only(text, "keep_start", reason="no example loses its start"),
    "packing": only(flag, False, reason="a batch counts examples, not packed rows"),
    "completion_only_loss": read(flag),
    "assistant_only_loss": read(flag),
    "loss_type": objective(anything, "nll", "chunked_nll"),
    "use_peft": read(flag, False),
    "lora_task_type": objective(text, "CAUSAL_LM"),
    "lora_r": read(count, 16, _NO_LORA),
    "lora_alpha": read(positive, 32, _NO_LORA),
    "lora_dropout": read(number, 0.05, _NO_LORA),
    "lora_target_modules": read(each(text), ["q_proj", "v_proj"], _NO_LORA),
    "use_rslora": read(flag, False, _NO_LORA),
    "use_dora": only(flag, False, reason="LoRA is the plain kind"),
    "lora_modules_to_save": only(anything, reason="LoRA trains its factors, and lora.rows"),
    "lora_target_parameters": only(anything, reason="lora.filter chooses the matrices"),
    # A saved config hides the value of every key that ends in `_token`.
    "eos_token": only(text, "<EOS_TOKEN>", reason="the chat template ends each turn"),
    **idle("padding gets no loss", "pad_token"),
    **idle("nothing is packed", "packing_strategy eval_packing"),
    **idle(KERNELS, "padding_free pad_to_multiple_of activation_offloading"),
    **idle(LOADER, "dataset_num_proc"),
    **idle(ORDER, "shuffle_dataset"),
}

OTHER_TRAINERS = {
    "KTO, reinforcement learning or another trainer's preferences": (
        "desirable_weight undesirable_weight pref_beta pref_loss num_generations reward_funcs "
        "reward_weights reward_model_path reward_model_name_or_path kl_coef num_ppo_epochs "
        "use_vllm temperature"
    ),
    "a reward model's training": "center_rewards_coefficient",
    "distillation": "teacher_model_name_or_path teacher_model_init_kwargs lmbda seq_kd",
    "masked language modelling": "mlm_probability",
}
"""Keys, separated by spaces, that neither SFT nor DPO has."""

_PLAIN_DPO = "DPO has the plain loss, and a reference that stays as it is"
DPO_ONLY: Rules = {
    "beta": copy(positive, "objective.beta", 0.1),
    "reference_free": read(flag, False),
    "ref_model_name_or_path": read(text, unused="there is no reference model"),
    "simpo_gamma": read(number, 0.5, "the loss is not SimPO's"),
    "cpo_alpha": objective(number, 0, reason=_PLAIN_DPO),
    "f_divergence_type": objective(text, "reverse_kl", reason=_PLAIN_DPO),
    "loss_weights": objective(each(number), [1.0], reason=_PLAIN_DPO),
    "label_smoothing": objective(number, 0, reason=_PLAIN_DPO),
    "rpo_alpha": objective(number, 0, reason=_PLAIN_DPO),
    "ld_alpha": objective(number, 1, reason=_PLAIN_DPO),
    "use_weighting": objective(flag, False, reason=_PLAIN_DPO),
    "sync_ref_model": objective(flag, False, reason=_PLAIN_DPO),
    **dict.fromkeys(
        ("max_prompt_length", "max_completion_length"),
        only(anything, reason="data.seq_len limits prompt and answer together"),
    ),
    **idle("the reference stays as it is", "ref_model_mixup_alpha ref_model_sync_steps"),
    **idle("only another loss reads it", "f_alpha_divergence_coef discopop_tau"),
    **idle("it changes only when the reference runs", "log_probs batch_size", "precompute_ref_"),
}
DPO_LOSSES = ("sigmoid", "sigmoid_norm", "simpo")

# The form that newmindai publishes with its models, where these lie under `training_args`.
_PUBLISHED_FORM: Rules = {
    "model_id": read(text),
    "base_model": read(text, unused="it repeats model_id"),
    "dataset": read(text),
    "combine_configs": read(flag, False, _NOT_HUB),
    "split": read(text, unused=_NOT_HUB),
    "format": read(text),
    "num_samples": read(count),
    "seq_len": copy(count, "data.seq_len"),
    "num_epochs": read(positive, unused="max_steps takes precedence"),
    "batch_size": read(count),
    "lr": copy(number, "optimizer.lr"),
    "save_best_metric": read(text),
    "val_steps": copy(count, "eval.every"),
    "val_samples": copy(count, "eval.max_rows"),
    "run_final_eval": read(flag, False),
    "eval_split": read(text, "test", _NO_EVAL),
    "eval_samples": read(count, unused=_NO_EVAL),
    "use_wandb": read(flag, False),
    "wandb_entity": read(text, unused="W&B is off"),
    "use_tensorboard": copy(flag, "logging.tensorboard"),
    "compile": copy(flag, "train.compile"),
    "fsdp_cpu_offload": copy(flag, "parallel.cpu_offload"),
    "enable_tf32": copy(flag, "train.tf32"),
    "disable_tf32": read(flag, False),
    "enable_profiler": read(flag, False),
    **{
        f"profiler_{key}": read(kind, unused="the profiler is off")
        for key, (_, kind) in PROFILER_OPTIONS.items()
    },
    "fp8": read(flag, False),
    "fp8_recipe": read(text, unused=_NO_FLOAT8),
    **{
        f"{operand}_{key}": read(text, unused=f"{_NO_FLOAT8}, or fp8_recipe takes precedence")
        for operand in FLOAT8_OPERANDS
        for key in ("scaling_granularity", "dtype")
    },
    **idle(SCORING, "val_batch_size"),
    **idle(OUTPUT, "log_file tensorboard_dir profiler_output_dir"),
    **idle(LOGS, "profiler_with_modules profiler_print_summary"),
    **idle(KERNELS, "cudnn_benchmark flash_attention memory_efficient_attention"),
    **idle("`model/` is always a Hugging Face folder", "checkpoint_type converted_from"),
}

RULES: Rules = {
    **_TRAINING_ARGUMENTS,
    **_SCRIPT_ARGUMENTS,
    **TRANSFORMERS_SCRIPTS,
    **TRL_ONLY,
    **_PUBLISHED_FORM,
}

_TRL_DEFAULTS = {
    "learning_rate": 2e-5,
    "bf16": True,
    "gradient_checkpointing": True,
    "logging_steps": 10,
    "dataset_test_split": "test",
}
TRL_RULES: Rules = {
    **RULES,
    **{key: replace(RULES[key], default=value) for key, value in _TRL_DEFAULTS.items()},
}
DPO_RULES: Rules = {
    **TRL_RULES,
    **DPO_ONLY,
    "learning_rate": replace(RULES["learning_rate"], default=1e-6),
    "max_length": replace(RULES["max_length"], default=1024),
    "loss_type": objective(each(text), *([name] for name in DPO_LOSSES), reason=_PLAIN_DPO),
    "alpha": objective(number, 0, reason=_PLAIN_DPO),  # AlphaPO's.
    **idle("treadle has no dropout", "disable_dropout"),
    **idle(SCORING, "generate_during_eval"),
}
