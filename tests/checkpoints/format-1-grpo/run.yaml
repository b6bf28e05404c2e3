output_dir: run
model: {path: source}
objective: {type: grpo}
data: {train: rows.jsonl, seq_len: 16, packing: false, shuffle: false}
train: {global_batch_size: 1, max_steps: 4, learning_rate: 0.003}
