# LoRA on GLM-5 at 128k tokens, on three nodes of eight 80 GB GPUs. Its frozen weights take 1.49 TB in bfloat16.
#
#     jaxcp plan configs/glm-5-lora-128k.yaml model.path=null --gpu h100      # needs no download and no GPU
#     jaxcp train configs/glm-5-lora-128k.yaml data.train=my/corpus
output_dir: runs/glm-5-lora-128k
model:
  path: zai-org/GLM-5
  config: # The model's own values, repeated so that it can be planned without a download.
    model_type: glm_moe_dsa
    vocab_size: 154880
    hidden_size: 6144
    num_hidden_layers: 78
    num_attention_heads: 64
    n_routed_experts: 256
    index_topk: 2048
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
  num_train_epochs: 1
  learning_rate: 1e-4
  lr_scheduler_type: cosine
  warmup_steps: 0.05
