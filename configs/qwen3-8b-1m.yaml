# Full fine-tuning of Qwen3-8B on rows of 1,048,576 tokens, on one node of eight 80 GB GPUs and 1 TB of host memory.
#
#     jaxcp plan configs/qwen3-8b-1m.yaml model.path=null --gpu h100 --host-gb 1000      # needs no download and no GPU
#     jaxcp train configs/qwen3-8b-1m.yaml data.train=my/corpus
output_dir: runs/qwen3-8b-1m
model:
  path: Qwen/Qwen3-8B
  config:
    # 32 times the context that it was trained with. The saved model carries both settings.
    max_position_embeddings: 1048576
    rope_scaling: {rope_type: yarn, factor: 32.0, original_max_position_embeddings: 32768}
    # The model's own values, repeated so that it can be planned without a download.
    model_type: qwen3
    vocab_size: 151936
    hidden_size: 4096
    intermediate_size: 12288
    num_hidden_layers: 36
    num_attention_heads: 32
    num_key_value_heads: 8
    head_dim: 128
mesh:
  cp: 8
  fsdp: true
data:
  train: data/train
  seq_len: 1048576
train:
  global_batch_size: 1
  offload_activations: true
  num_train_epochs: 1
  learning_rate: 1e-5
  lr_scheduler_type: cosine_with_min_lr
  lr_scheduler_kwargs: {min_lr_rate: 0.1}
  warmup_steps: 0.05
  adam_beta2: 0.95
  weight_decay: 0.1
