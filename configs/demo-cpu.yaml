# What `make demo` runs: twelve model-written chats through a 135M model, on any CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
input-file: examples/chats.jsonl
output-dir: out/demo
max-seq-len: 1024
