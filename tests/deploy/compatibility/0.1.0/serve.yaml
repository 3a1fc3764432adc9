# For `serve deploy deploy/serve.yaml`, on a Ray cluster whose nodes have Lockstep installed.
# Deploy it again after a change, and Serve replaces the groups one at a time.
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1
  port: 8000
# grpc_options:
#   port: 9000
#   grpc_servicer_functions: [cluster.ingress.grpc.v1.inference_pb2_grpc.add_InferenceServicer_to_server]
logging_config:
  enable_access_log: false
applications:
  - name: lockstep
    import_path: deploy.app:build
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      tensor-parallel-size: 2
