# `buf generate ../../protos` writes the Go code of the schema into gen/.
version: v2
managed:
  enabled: true
  override:
    - {file_option: go_package_prefix, value: example.com/search/gen}
plugins:
  - {local: protoc-gen-go, out: gen, opt: paths=source_relative}
  - {local: protoc-gen-go-grpc, out: gen, opt: paths=source_relative}
