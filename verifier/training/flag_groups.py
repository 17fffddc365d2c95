"""How `verifier train --help` orders its flags: by what the user is deciding."""

from dataclasses import fields

from verifier.data.columns import Columns

GROUPS = {
    "A first run needs only these": "model_path data_path run_name num_epochs max_length dry_run config",
    "Data": """validation_data_path data_weights balance_labels data_num_response truncation
        system_prompt prompt_suffix chat_template chat_template_kwargs""",
    "Data: which column holds what": " ".join(field.name for field in fields(Columns)),
    "Model": """tokenizer_path head num_labels keep_layers freeze_layers lora_rank use_dora
        p_dropout attention_dropout""",
    "Optimisation: the loss": "train_bt_model objective prompt_value lm_loss_weight lm_head_path",
    "Optimisation: the steps": """num_steps total_batch_size small_group_size max_lr warmup_steps disable_lr_schedule
        beta1 beta2 weight_decay grad_norm_clip seed""",
    "Scale: memory, speed and several GPUs": """sharding context_parallel precision compile attention_kernel
        micro_batch_tokens micro_batch_size gradient_checkpointing activation_gib
        dry_run_ranks dry_run_gpu_gib dry_run_gpu_tflops""",
    "Saving": "output_dir save_every max_keep_ckpts best_by push_to_hub",
    "Logging and validation": "eval_every eval_size eval_buckets track tracker logger_tags dataset_name debug",
}
