"""Pretrained speech encoders behind one interface, with one module for each family.

To add an encoder:

1. Subclass `Encoder` in a new module, or `StagedEncoder` if it runs on packed frames. Both are in base.py, and
   whisper.py is a short example.
2. Register the class in `ENCODER_REGISTRY` in spec.py, under the `model_type` of its config.json.
3. Add a tiny version to tests/support/encoders.py, so that the tests of all families run on it.

Another package registers a new encoder as an entry point instead: see docs/extending.md.
"""
