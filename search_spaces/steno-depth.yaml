# For Sténo: the reader's depth, and how many of the tower's top layers are tuned. The model card has 6 with 2, and 10 with 3.
model.reader.layers: [4, 6, 10]
train.tune_encoder_layers: [1, 2, 3]
