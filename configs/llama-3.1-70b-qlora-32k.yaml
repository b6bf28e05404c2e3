# QLoRA on Llama-3.1-70B at 32k tokens, on one 80 GB GPU.
#
#     jaxcp plan configs/llama-3.1-70b-qlora-32k.yaml model.path=null --gpu h100      # needs no download and no GPU
#     jaxcp train configs/llama-3.1-70b-qlora-32k.yaml data.train=my/corpus
output_dir: runs/llama-3.1-70b-qlora-32k
model:
  path: meta-llama/Llama-3.1-70B
  config: # The model's own values, repeated so that it can be planned without access to it.
    model_type: llama
    vocab_size: 128256
    hidden_size: 8192
    intermediate_size: 28672
    num_hidden_layers: 80
    num_attention_heads: 64
    num_key_value_heads: 8
    max_position_embeddings: 131072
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
