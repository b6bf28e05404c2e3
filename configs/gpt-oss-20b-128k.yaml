# Full fine-tuning of gpt-oss-20b at its whole context, on one node of eight 80 GB GPUs.
#
#     jaxcp plan configs/gpt-oss-20b-128k.yaml model.path=null --gpu h100      # needs no download and no GPU
#     jaxcp train configs/gpt-oss-20b-128k.yaml data.train=my/corpus
output_dir: runs/gpt-oss-20b-128k
model:
  path: openai/gpt-oss-20b
  config:
    # The model's own values, repeated so that it can be planned without a download.
    model_type: gpt_oss
    num_hidden_layers: 24
    num_local_experts: 32
mesh:
  cp: 8
  fsdp: true
data:
  train: data/train
  seq_len: 131072
train:
  global_batch_size: 1
  num_train_epochs: 1
  learning_rate: 1e-5
  lr_scheduler_type: cosine_with_min_lr
  lr_scheduler_kwargs: {min_lr_rate: 0.1}
  warmup_steps: 0.05
  adam_beta2: 0.95
  weight_decay: 0.1
