# QLoRA on Qwen3-8B at 32k tokens, on one GPU of 16 GB or more.
#
#     jaxcp plan configs/qwen3-8b-qlora-32k.yaml model.path=null --gpu h100      # needs no download and no GPU
#     jaxcp train configs/qwen3-8b-qlora-32k.yaml data.train=my/corpus
output_dir: runs/qwen3-8b-qlora-32k
model:
  path: Qwen/Qwen3-8B
  config: # The model's own values, repeated so that it can be planned without a download.
    model_type: qwen3
    vocab_size: 151936
    hidden_size: 4096
    intermediate_size: 12288
    num_hidden_layers: 36
    num_attention_heads: 32
    num_key_value_heads: 8
    head_dim: 128
    max_position_embeddings: 40960
  lora: {r: 16, alpha: 32, target_modules: all-linear, frozen_dtype: nf4}
mesh:
  dp: 1
data:
  train: data/train
  seq_len: 32768
train:
  global_batch_size: 1
  offload_activations: true
  num_train_epochs: 1
  learning_rate: 1e-4
  lr_scheduler_type: cosine
  warmup_steps: 0.05
