# Fractions of the frames and of the channels that are masked.
masks:
  - {name: none, train.augment: {time_mask: 0, frequency_mask: 0}}
  - {name: time, train.augment: {time_mask: 0.05, frequency_mask: 0}}
  - {name: strong-time, train.augment: {time_mask: 0.2, frequency_mask: 0}}
  - {name: time-and-frequency, train.augment: {time_mask: 0.05, frequency_mask: 0.1}}
