seed: 0
steps: 20
batch_size: 64
learning_rate: 0.01
weight_decay: 0.05
width: 128
