"""Queries the socket in argv[1] about the process in argv[2], with stubs on PYTHONPATH.

It prints what it found as JSON. argv[3] is `report --json`, which must parse as a Job.
"""

import json
import sys

import grpc
from google.protobuf import json_format
from gputally.v1 import job_pb2
from gputally.v1 import node_service_pb2 as api
from gputally.v1.node_service_pb2_grpc import NodeServiceStub
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

channel = grpc.insecure_channel(f"unix://{sys.argv[1]}", [("grpc.default_authority", "localhost")])
node = NodeServiceStub(channel)
health = HealthStub(channel).Check(HealthCheckRequest(service="gputally.v1.NodeService"))

reported = json_format.Parse(sys.argv[3], job_pb2.Job())
listed = node.ListProcesses(api.ListProcessesRequest(job_id=reported.id, page_size=1000)).processes
process = next(one for one in listed if one.pid == int(sys.argv[2]))
job = node.GetJob(api.GetJobRequest(id=process.job_id)).job
first = next(node.Watch(api.WatchRequest(job_id=job.id, interval_seconds=3600)))

found = {
    "health": HealthCheckResponse.ServingStatus.Name(health.status),
    "call": process.threads[0].call,
    "sameStart": job.start_time == reported.start_time,
    "hasMpiFigure": job.efficiency.HasField("mpi_parallel"),
    "hasGpuFigure": job.efficiency.HasField("gpu_parallel"),
    "watched": [one.id for one in first.snapshot.jobs],
}
print(json.dumps(found))
