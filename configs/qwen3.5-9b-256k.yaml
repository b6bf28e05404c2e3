# Full fine-tuning of Qwen3.5-9B's language model at its whole context, on one node of eight 80 GB GPUs.
#
#     jaxcp plan configs/qwen3.5-9b-256k.yaml model.path=null --gpu h100      # needs no download and no GPU
#     jaxcp train configs/qwen3.5-9b-256k.yaml data.train=my/corpus
output_dir: runs/qwen3.5-9b-256k
model:
  path: Qwen/Qwen3.5-9B
  config:
    # The model's own values, repeated so that it can be planned without a download.
    model_type: qwen3_5_text
    vocab_size: 248320
    hidden_size: 4096
    intermediate_size: 12288
    num_hidden_layers: 32
    max_position_embeddings: 262144
mesh:
  cp: 8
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
