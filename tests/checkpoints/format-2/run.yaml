output_dir: run
model: {path: source}
data: {train: rows.jsonl, seq_len: 16}
train: {global_batch_size: 2, max_steps: 5, learning_rate: 0.03}
