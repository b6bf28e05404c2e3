# Full fine-tuning of Nemotron 3 Nano (Mamba-2, attention and experts), on two nodes of eight 80 GB GPUs.
#
#     jaxcp plan configs/nemotron-3-nano-256k.yaml model.path=null --gpu h100      # needs no download and no GPU
#     jaxcp train configs/nemotron-3-nano-256k.yaml data.train=my/corpus
output_dir: runs/nemotron-3-nano-256k
model:
  path: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
  config:
    # The model's own values, repeated so that it can be planned without a download.
    model_type: nemotron_h
    hybrid_override_pattern: MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME
    hidden_size: 2688
    num_key_value_heads: 2
    mamba_num_heads: 64
    n_routed_experts: 128
    num_experts_per_tok: 6
    routed_scaling_factor: 2.5
    moe_intermediate_size: 1856
    moe_shared_expert_intermediate_size: 3712
    max_position_embeddings: 262144
mesh:
  cp: 16
  fsdp: true
data:
  train: data/train
  seq_len: 262144
train:
  global_batch_size: 1
  num_train_epochs: 1
  learning_rate: 1e-5
  lr_scheduler_type: cosine_with_min_lr
  lr_scheduler_kwargs: {min_lr_rate: 0.1}
  warmup_steps: 0.05
  adam_beta2: 0.95
  weight_decay: 0.1
