"""`lockstep.v1.Inference`, as a translation to a `Job` and from its `Delta`s. Importing this is cheap."""

SERVICER_FUNCTIONS = ["lockstep.v1.inference_pb2_grpc.add_InferenceServicer_to_server"]
"""For Serve's `grpc_options`."""
