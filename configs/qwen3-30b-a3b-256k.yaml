# Full fine-tuning of Qwen3-30B-A3B at its whole context, on two nodes of eight 80 GB GPUs.
#
#     jaxcp plan configs/qwen3-30b-a3b-256k.yaml model.path=null --gpu h100      # needs no download and no GPU
#     jaxcp train configs/qwen3-30b-a3b-256k.yaml data.train=my/corpus
output_dir: runs/qwen3-30b-a3b-256k
model:
  path: Qwen/Qwen3-30B-A3B-Instruct-2507
  config:
    output_router_logits: true # adds the load-balancing loss
    # The model's own values, repeated so that it can be planned without a download.
    model_type: qwen3_moe
    vocab_size: 151936
    hidden_size: 2048
    num_hidden_layers: 48
    num_attention_heads: 32
    num_key_value_heads: 4
    head_dim: 128
    num_experts: 128
    num_experts_per_tok: 8
    moe_intermediate_size: 768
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
