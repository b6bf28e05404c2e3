# Full fine-tuning of Qwen3-VL-8B with its vision encoder at 128k tokens, on one node of eight 80 GB GPUs.
#
#     jaxcp plan configs/qwen3-vl-8b-128k.yaml model.path=null --gpu h100      # needs no download and no GPU
#     jaxcp train configs/qwen3-vl-8b-128k.yaml data.train=my/chats.jsonl
output_dir: runs/qwen3-vl-8b-128k
model:
  path: Qwen/Qwen3-VL-8B-Instruct
  config: # The model's own values, repeated so that it can be planned without a download.
    model_type: qwen3_vl
    vocab_size: 151936
    hidden_size: 4096
    intermediate_size: 12288
    num_hidden_layers: 36
    num_attention_heads: 32
    num_key_value_heads: 8
    max_position_embeddings: 262144
    vision_config: {depth: 27, hidden_size: 1152, out_hidden_size: 4096}
mesh:
  cp: 8
  fsdp: true
data:
  train: data/train
  seq_len: 131072
  image_processor:
    size: {longest_edge: 1048576} # pixels, which make 1,024 tokens: a row holds over a hundred pages
  image_tokens: 131072 # for a plan with no data: a row that is all images
train:
  global_batch_size: 1
  num_train_epochs: 1
  learning_rate: 1e-5
  lr_scheduler_type: cosine
  warmup_steps: 0.05
