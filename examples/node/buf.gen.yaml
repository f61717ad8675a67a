version: v2
clean: true
plugins:
  - local: protoc-gen-es
    out: generated
    opt: [target=js, import_extension=js]
