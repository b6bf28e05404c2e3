# LoRA on GLM-5 at 128k tokens, on 24 80 GB GPUs. Its frozen weights take 1.49 TB in bfloat16.
#
#     jaxcp plan configs/glm-5-lora-128k.yaml --gpu h100      # downloads config.json, and needs no GPU
#     jaxcp train configs/glm-5-lora-128k.yaml data.train=my/corpus
output_dir: runs/glm-5-lora-128k
model:
  path: zai-org/GLM-5
  lora: {r: 16, alpha: 32}
mesh:
  cp: 24
  fsdp: true
  expert_parallel: true
data:
  train: data/train
  seq_len: 131072
train:
  global_batch_size: 1
  offload_activations: true
  recompute_attention: true
  num_train_epochs: 1
  learning_rate: 1e-4
  lr_scheduler_type: cosine
  warmup_steps: 0.05
