version: v2
lint:
  use:
    - STANDARD
    - COMMENTS
  ignore_only:
    ENUM_VALUE_PREFIX: # It would spell DTYPE_BOOL as D_TYPE_BOOL.
      - tensorsift/v1/tensor.proto
breaking:
  use:
    - FILE
