# LoRA on DeepSeek-V4-Flash at 256k tokens, on twelve 80 GB GPUs. Its frozen weights take 570 GB in bfloat16.
#
#     jaxcp plan configs/deepseek-v4-flash-lora-256k.yaml --gpu h100      # downloads config.json, and needs no GPU
#     jaxcp train configs/deepseek-v4-flash-lora-256k.yaml data.train=my/corpus
output_dir: runs/deepseek-v4-flash-lora-256k
model:
  path: deepseek-ai/DeepSeek-V4-Flash
  lora: {r: 16, alpha: 32}
mesh:
  cp: 12
  fsdp: true
  expert_parallel: true
data:
  train: data/train
  seq_len: 262144
train:
  global_batch_size: 1
  offload_activations: true
  recompute_attention: true
  num_train_epochs: 1
  learning_rate: 1e-4
  lr_scheduler_type: cosine
  warmup_steps: 0.05
