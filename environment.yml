name: jaxref
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13  # onnxruntime has no wheels for the very newest
  - onednn
  - pip
  - pip:
      - -e .[notebooks]
