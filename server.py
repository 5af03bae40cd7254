"""A generator behind one URL, for `vllm_mode: server`.

    python server.py --model Qwen/Qwen3-1.7B --port 8000
    python server.py --model Qwen/Qwen3-8B --host 0.0.0.0 --tensor_parallel_size 2 --data_parallel_size 4

This process serves HTTP and holds no model. The engine runs in worker processes, which it can kill and replace.
Requests run one at a time, so no sample sees a partial update. docs/server.md describes the protocol.

Sections: 1 wire format, 2 worker, 3 supervisor, 4 routes, 5 CLI. The request models are in rlkit.py.
"""

import argparse
import asyncio
import enum
import faulthandler
import json
import math
import multiprocessing
import os
import secrets
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import fastapi
import numpy as np
import psutil
import pydantic
import torch
import tqdm
import transformers
import uvicorn
import xxhash
from fastapi import HTTPException, Query, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

import rlkit
from rlkit import GenerateRequest, Prompt, Row, Sample, Sampling, UploadName

MAX_BODY_BYTES = 64 * 2**20
MAX_UPLOADED_REQUEST_BYTES = 2**30
MAX_REQUEST_TOKENS = 2**28  # samples x max_tokens
MAX_QUEUED_REQUESTS = 64
MAX_UPLOADS = 8
MAX_PREFETCHED_BATCHES = 16
START_TIMEOUT = 1800

# 1. Wire format #######################################################################################################


class TensorFrame(NamedTuple):
    header: rlkit.TensorHeader
    gaps_offset: int
    values_offset: int


def get_dtype(header: rlkit.TensorHeader) -> torch.dtype:
    return getattr(torch, header.dtype.removeprefix("torch."))


def index_upload(path: Path, expected: dict[str, torch.Tensor], is_patch: bool) -> list[TensorFrame]:
    """Locate each tensor in an upload. Raise ValueError unless all of it is valid."""
    frames = []
    missing_names = set(expected)
    with open(path, "rb") as file:
        while line := file.readline(4096):
            header = parse_request(rlkit.TensorHeader, line)
            name = header.name
            if name not in missing_names or header.shape != list(expected[name].shape):
                raise ValueError(f"the model has no tensor {name} of shape {header.shape}, or it appears twice")
            size = expected[name].numel()
            if header.count > size or header.count < size and not is_patch:
                raise ValueError(f"{name} has {size} values, not {header.count}")
            gaps_offset = file.tell()
            if header.count < size and np.frombuffer(file.read(header.count), np.uint8).sum(dtype=np.int64) >= size:
                raise ValueError(f"it changes values past the end of {name}")
            frames.append(TensorFrame(header, gaps_offset, file.tell()))
            if file.seek(header.count * get_dtype(header).itemsize, os.SEEK_CUR) > path.stat().st_size:
                raise ValueError(f"it ends inside {name}")
            missing_names.remove(name)
    if missing_names:
        raise ValueError(f"it lacks {min(missing_names)}")
    return frames


def apply_frame(upload: torch.Tensor, frame: TensorFrame, target: torch.Tensor) -> None:
    count = frame.header.count
    values = upload[frame.values_offset :][: count * target.itemsize].to(target.device, copy=True).view(target.dtype)
    if count == target.numel():
        target.view(-1).copy_(values)
    else:
        indices = upload[frame.gaps_offset :][:count].to(target.device).cumsum(0)
        target.view(-1)[indices] = values


def parse_request[T: pydantic.BaseModel](model_class: type[T], body: bytes) -> T:
    try:
        return model_class.model_validate_json(body)
    except pydantic.ValidationError as errors:
        details = errors.errors(include_input=False, include_url=False)[:3]
        messages = [f"{'.'.join(map(str, error['loc']))}: {error['msg']}" for error in details]
        raise HTTPException(400, f"Invalid request. {'; '.join(messages):.500}") from None


def format_error(error: HTTPException) -> Row:
    return {"status": error.status_code} | (error.detail if isinstance(error.detail, dict) else {"error": error.detail})


# 2. Worker ############################################################################################################


def load_config_and_processor(args: argparse.Namespace) -> tuple[rlkit.ModelConfig, rlkit.Processor]:
    return rlkit.load_config_and_processor(
        args.model, args.trust_remote_code, args.model_revision, args.processor_kwargs
    )


class SharedState:
    """Values in shared memory, which the supervisor and the workers access without a message."""

    def __init__(self) -> None:
        self.last_progress_time = multiprocessing.RawValue("d", 0)
        self.is_cancelled = multiprocessing.RawValue("b", 0)


class Worker:
    """One process of one engine replica. Each public method is a command that the supervisor can send."""

    def __init__(self, args: argparse.Namespace, rank: int, directory: Path, shared: SharedState) -> None:
        self.args = args
        self.replica = rank // args.tensor_parallel_size
        self.directory = directory
        self.shared = shared
        self.device = torch.device("cuda", rank) if torch.cuda.is_available() else torch.device("cpu")
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        self.generator = self.start_vllm(rank) if args.use_vllm else self.start_transformers()
        self.weights: dict[str, torch.Tensor] = {}  # the base of the next patch
        self.streamed_requests: dict[str, rlkit.SampleRequest] = {}
        self.streamed_samples: dict[str, Sample] = {}  # finished
        self.last_progress_time = 0.0  # unlike the shared value, not reset by each command
        self.fits_on_gpu = self.device.type == "cuda" and args.model_bytes < torch.cuda.mem_get_info()[0] / 2

    def start_transformers(self) -> rlkit.TransformersGenerator:
        args = self.args
        torch.set_num_threads(max(1, torch.get_num_threads() // args.worker_count))
        model_config, processor = load_config_and_processor(args)
        model_class = rlkit.get_model_class(model_config)
        model = rlkit.load_weights(
            model_class,
            args.model,
            dtype=args.dtype,
            revision=args.model_revision,
            trust_remote_code=args.trust_remote_code,
        )
        for parameter in model.parameters():  # memory-mapped tensors are unaligned, which changes rounding
            parameter.data = parameter.data.clone()
        return rlkit.TransformersGenerator(model.to(self.device), processor)

    def start_vllm(self, rank: int) -> rlkit.VllmGenerator:
        args = self.args
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(args.worker_count))
        store = torch.distributed.FileStore(str(self.directory / "store"), args.worker_count)
        rlkit.init_local_process_group(store, rank, args.worker_count)
        keys = ("tensor_parallel_size", "enforce_eager", "disable_custom_all_reduce", "trust_remote_code")
        options = {key: getattr(args, key) for key in keys}
        options |= {"revision": args.model_revision, "mm_processor_kwargs": args.processor_kwargs or None}
        options["max_model_len"] = args.max_model_len or -1  # -1 selects the longest context that fits the KV cache
        if self.device.type == "cuda":
            options["gpu_memory_utilization"] = args.gpu_memory_utilization
        else:
            options["kv_cache_memory_bytes"] = rlkit.GIB
        return rlkit.VllmGenerator(args.model, args.dtype, **options | args.engine_kwargs)

    def get_max_model_len(self) -> int:
        if isinstance(self.generator, rlkit.VllmGenerator):
            return self.generator.max_model_len
        return self.args.max_model_len or getattr(
            self.generator.model.config.get_text_config(), "max_position_embeddings", 8192
        )

    def report_progress(self) -> None:
        self.last_progress_time = self.shared.last_progress_time.value = time.monotonic()

    def report_progress_or_cancel(self) -> None:
        self.report_progress()
        # Tensor-parallel workers could see the flag at different steps.
        if self.shared.is_cancelled.value and self.args.tensor_parallel_size == 1:
            raise rlkit.RunError("The client disconnected.")

    def allocate_tensor(self, header: rlkit.TensorHeader) -> torch.Tensor:
        if self.fits_on_gpu:
            return torch.empty(header.shape, dtype=get_dtype(header), device=self.device)
        path = str(self.directory / header.name)  # one copy for all workers
        return torch.from_file(path, True, math.prod(header.shape), dtype=get_dtype(header)).view(header.shape)

    def load_weights(self, version: str, path: Path, frames: list[TensorFrame], is_patch: bool) -> rlkit.Checksums:
        def iterate_patched_weights() -> rlkit.Weights:
            upload = torch.from_numpy(np.memmap(path, mode="c"))
            for frame in frames:
                name = frame.header.name
                if name not in self.weights or self.weights[name].dtype != get_dtype(frame.header):
                    self.weights[name] = self.allocate_tensor(frame.header)
                apply_frame(upload, frame, self.weights[name])
                self.report_progress()
                yield name, self.weights[name]

        self.streamed_requests = {}
        if not is_patch:  # the weights may belong to another run
            self.generator.abort_requests()
        return self.generator.load(version, iterate_patched_weights())

    def generate(self, prompts: list[Prompt], sampling: Sampling, should_wait: bool) -> list[list[Sample]] | None:
        if len(self.generator.prefetched_batches) >= MAX_PREFETCHED_BATCHES:
            self.generator.abort_requests()
        method = self.generator.sample if should_wait else self.generator.start
        with self.attribute_errors_to_request():
            return method(
                prompts[self.replica :: self.args.data_parallel_size], sampling, self.report_progress_or_cancel
            )

    def poll(self, new: dict[str, rlkit.SampleRequest], pending_ids: list[str]) -> tuple[list[str], dict[str, Sample]]:
        """Return the ids of this replica's pending samples, and those of them that have finished."""
        requests = self.streamed_requests | {key: x for key, x in new.items() if x.replica == self.replica}
        self.streamed_requests = {key: requests[key] for key in pending_ids if key in requests}
        self.streamed_samples = {key: x for key, x in self.streamed_samples.items() if key in self.streamed_requests}
        unfinished = {key: x for key, x in self.streamed_requests.items() if key not in self.streamed_samples}
        if new:
            self.report_progress()
        if unfinished:
            with self.attribute_errors_to_request():
                self.streamed_samples |= self.generator.poll(unfinished, self.report_progress_or_cancel)
            if time.monotonic() - self.last_progress_time > self.args.stall_timeout and not self.streamed_samples:
                raise TimeoutError(f"No progress for {self.args.stall_timeout:g} s.")
        return list(self.streamed_requests), self.streamed_samples

    def reset_prefix_cache(self) -> None:
        self.generator.reset_prefix_cache()

    @contextmanager
    def attribute_errors_to_request(self) -> Iterator[None]:
        """If the engine can still generate after an error, the request caused it."""
        try:
            yield
        except Exception as error:
            self.generator.sample([Prompt([0])], Sampling(max_tokens=1), self.report_progress)
            raise HTTPException(400, f"{type(error).__name__}: {error}") from None

    def generate_until_command(self, pipe: Connection) -> None:
        """Advance unfinished requests, such as prefetched ones, while no command is waiting."""
        generator = self.generator
        if isinstance(generator, rlkit.VllmGenerator):
            while generator.unfinished_ids and not any(rlkit.all_gather_objects(pipe.poll(), generator.process_group)):
                generator.step_engine(self.report_progress)


def run_worker(args: argparse.Namespace, rank: int, directory: Path, pipe: Connection, shared: SharedState) -> None:
    """Answer each command with (HTTP status, result or error message)."""

    def exit_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    tqdm.tqdm.set_lock(threading.RLock())  # the default lock is a semaphore, which a killed process would leak
    faulthandler.register(signal.SIGUSR1)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    try:
        worker = Worker(args, rank, directory, shared)
        pipe.send((200, worker.get_max_model_len()))
        while True:
            worker.generate_until_command(pipe)
            method_name, *arguments = pipe.recv()
            try:
                pipe.send((200, getattr(worker, method_name)(*arguments)))
            except HTTPException as error:
                pipe.send((error.status_code, error.detail))
    except Exception as error:
        traceback.print_exc()
        pipe.send((500, f"The engine failed. {type(error).__name__}: {error}"))


# 3. Supervisor ########################################################################################################


class EngineState(enum.Enum):
    STARTING = enum.auto()
    READY = enum.auto()
    FAILED = enum.auto()
    CLOSED = enum.auto()


class Supervisor:
    """Owns the worker processes. Only the single thread of `job_queue` communicates with them."""

    def __init__(self, args: argparse.Namespace, directory: Path) -> None:
        self.args = args
        self.directory = directory / "workers"
        self.shared = SharedState()
        self.job_queue = ThreadPoolExecutor(1)
        self.processes: list[BaseProcess] = []
        self.pipes: list[Connection] = []
        self.state = EngineState.STARTING
        self.unavailable_reason = "The engine is starting."
        self.timeout = math.inf  # of the command in progress
        self.version = ""
        self.max_model_len = 0

    def require_ready(self) -> None:
        if self.state is not EngineState.READY:
            raise HTTPException(503, self.unavailable_reason)

    def mark_failed(self, reason: str) -> None:
        if self.state in (EngineState.STARTING, EngineState.READY):
            self.unavailable_reason = f"{reason} A new engine is starting."
            self.state = EngineState.FAILED

    def start_workers(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)
        self.directory.mkdir()
        self.processes = []
        self.pipes = []
        self.version = ""
        self.state = EngineState.STARTING
        context = multiprocessing.get_context("spawn")
        for rank in range(self.args.worker_count):
            pipe, worker_pipe = context.Pipe()
            process = context.Process(
                target=run_worker, args=(self.args, rank, self.directory, worker_pipe, self.shared)
            )
            process.start()
            worker_pipe.close()
            self.processes.append(process)
            self.pipes.append(pipe)
        self.max_model_len = min(self.send_command(timeout=START_TIMEOUT))
        self.state = EngineState.READY

    def send_command(self, *command: object, timeout: float = 0) -> list:
        """Send `command`, unless it is empty, to every worker, and return their results."""
        self.shared.last_progress_time.value = time.monotonic()
        self.timeout = timeout or self.args.stall_timeout
        replies: dict[Any, tuple[int, Any]] = {}
        try:
            for pipe in self.pipes if command else ():
                pipe.send(command)
            while len(replies) < len(self.pipes) and all(status != 500 for status, _ in replies.values()):
                ready_pipes: list = wait([pipe for pipe in self.pipes if pipe not in replies])
                replies |= {pipe: pipe.recv() for pipe in ready_pipes}
        except (EOFError, OSError):
            self.mark_failed("An engine process died, possibly out of memory.")
            raise HTTPException(503, {"error": self.unavailable_reason, "restarted": True}) from None
        finally:
            self.timeout = math.inf
        status, error_message = max(replies.values(), key=lambda reply: reply[0])
        if status == 500:
            self.mark_failed(error_message)
        if status != 200:
            raise HTTPException(status, error_message)
        return [replies[pipe][1] for pipe in self.pipes]

    def list_live_processes(self) -> list[BaseProcess]:
        return [process for process in self.processes if process.is_alive()]

    def kill_workers(self) -> None:
        for process in self.list_live_processes():
            with suppress(psutil.NoSuchProcess):
                for descendant in psutil.Process(process.pid).children(recursive=True):
                    descendant.kill()
            process.kill()
            process.join(30)

    def check_progress(self) -> None:
        timeout = self.timeout
        if time.monotonic() - self.shared.last_progress_time.value > timeout:
            self.mark_failed(f"The engine made no progress for {timeout:g} s.")
            for process in self.list_live_processes():
                psutil.Process(process.pid).send_signal(signal.SIGUSR1)  # prints its stacks
            time.sleep(0.5)
            self.kill_workers()
        elif self.state is EngineState.READY and len(self.list_live_processes()) < len(self.processes):
            self.mark_failed("An engine process died.")

    def supervise(self) -> str:
        """Keep an engine running. Return the reason when one fails to start."""
        try:
            while True:
                start = self.job_queue.submit(self.start_workers)
                while not start.done() or self.state is EngineState.READY:
                    time.sleep(0.1)
                    self.check_progress()
                if error := start.exception():
                    return f"The engine did not start: {getattr(error, 'detail', error)}"
                print(f"rlkit-server: {self.unavailable_reason}", file=sys.stderr, flush=True)
                self.kill_workers()
        finally:
            self.state = EngineState.CLOSED
            self.job_queue.shutdown(wait=False, cancel_futures=True)
            self.kill_workers()


# 4. Routes ############################################################################################################


class Routes:
    """The request handlers. Those that need the engine pass a function to `enqueue_job`."""

    def __init__(self, args: argparse.Namespace, directory: Path) -> None:
        self.args = args
        self.supervisor = Supervisor(args, directory)
        self.upload_directory = Path(tempfile.mkdtemp(dir=directory))
        self.queued_job_count = 0
        model_config, self.processor = load_config_and_processor(args)
        meta_model = rlkit.create_uninitialized_model(model_config, args.dtype, "meta", args.trust_remote_code)
        self.expected_tensors = rlkit.get_named_weights(meta_model)
        self.vocab_size = model_config.get_text_config().vocab_size
        generation_config = meta_model.generation_config
        with suppress(OSError):
            generation_config = transformers.GenerationConfig.from_pretrained(args.model, revision=args.model_revision)
        self.eos_ids = rlkit.get_eos_ids(self.processor, generation_config)
        self.description = rlkit.describe_model(model_config, self.processor, args.dtype)
        args.model_bytes = sum(tensor.nbytes for tensor in self.expected_tensors.values())

    async def get_health(self) -> Row:
        self.supervisor.require_ready()
        return {"status": "ok"}

    async def get_info(self) -> Row:
        self.supervisor.require_ready()
        return {
            "model": self.args.model,
            "max_model_len": self.supervisor.max_model_len,
            "version": self.supervisor.version,
            "replicas": self.args.data_parallel_size,
            "description": self.description,
        }

    async def put_upload(self, name: UploadName, offset: Annotated[int, Query(ge=0)], request: Request) -> Row:
        """A chunk may be sent repeatedly. The digest verifies the complete upload when it is used."""
        path = self.upload_directory / name
        max_bytes = max(2 * self.args.model_bytes, MAX_UPLOADED_REQUEST_BYTES)
        if not path.exists():
            for oldest in sorted(self.upload_directory.glob("[!.]*"), key=os.path.getmtime)[: 1 - MAX_UPLOADS]:
                oldest.unlink()
        try:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb", buffering=0) as file:
                async for chunk in request.stream():
                    if offset + len(chunk) > max_bytes:
                        raise HTTPException(400, f"An upload holds at most {max_bytes} bytes.")
                    file.seek(offset)
                    offset += file.write(chunk)
        except OSError as error:
            path.unlink(missing_ok=True)
            raise HTTPException(507, f"The server cannot store the upload under TMPDIR: {error}.") from None
        return {"size": offset}

    @contextmanager
    def consume_upload(self, name: str, digest: str | None) -> Iterator[Path]:
        path = self.upload_directory / f".{name}"
        try:
            is_valid = False
            with suppress(FileNotFoundError, ValueError):
                (self.upload_directory / name).rename(path)
                is_valid = xxhash.xxh3_64_hexdigest(np.memmap(path, mode="r").data) == digest
            if not is_valid:
                raise HTTPException(409, "The upload is missing, incomplete or corrupt. Send it again.")
            yield path
        finally:
            path.unlink(missing_ok=True)

    async def post_weights(self, request: Request) -> Response:
        body = parse_request(rlkit.WeightsRequest, await request.body())
        supervisor = self.supervisor

        def load_weights() -> Row:
            is_patch = body.base is not None
            with self.consume_upload(body.upload, body.digest) as path:
                if is_patch and body.base != (supervisor.version or None):
                    raise HTTPException(409, f"The patch applies to weight version {body.base}, which is not loaded.")
                try:
                    frames = index_upload(path, self.expected_tensors, is_patch)
                except ValueError as error:
                    raise HTTPException(400, f"The upload does not fit {self.args.model}: {error}.") from None
                checksums, *other_checksums = supervisor.send_command(
                    "load_weights", body.version, path, frames, is_patch
                )
            if any(other != checksums for other in other_checksums):
                supervisor.mark_failed("The replicas returned different checksums.")
                raise HTTPException(500, supervisor.unavailable_reason)
            supervisor.version = body.version
            return {"version": body.version, "checksums": checksums}

        return await self.enqueue_job(load_weights)

    async def read_body(self, request: Request, upload: str | None, digest: str | None) -> bytes:
        def read_upload(name: str) -> bytes:
            with self.consume_upload(name, digest) as path:
                if path.stat().st_size > MAX_UPLOADED_REQUEST_BYTES:
                    raise HTTPException(413, f"An uploaded request holds at most {MAX_UPLOADED_REQUEST_BYTES} bytes.")
                return path.read_bytes()

        self.supervisor.require_ready()
        return await asyncio.to_thread(read_upload, upload) if upload else await request.body()

    async def post_generate(
        self, request: Request, upload: UploadName | None = None, digest: str | None = None
    ) -> Response:
        body = await asyncio.to_thread(parse_request, GenerateRequest, await self.read_body(request, upload, digest))
        prompts, sampling = await asyncio.to_thread(self.decode_request, body)

        def generate() -> Row:
            self.require_version(body.version)
            results = self.supervisor.send_command("generate", prompts, sampling, body.wait)
            if not body.wait:
                return {"started": len(prompts)}
            groups: list = [None] * len(prompts)
            for replica, replica_groups in enumerate(results[:: self.args.tensor_parallel_size]):
                groups[replica :: self.args.data_parallel_size] = replica_groups
            return rlkit.encode_samples([sample for samples in groups for sample in samples])

        return await self.enqueue_job(generate)

    async def post_poll(
        self, request: Request, upload: UploadName | None = None, digest: str | None = None
    ) -> Response:
        body = await asyncio.to_thread(parse_request, rlkit.PollRequest, await self.read_body(request, upload, digest))
        if sum(streamed.n for streamed in body.new) > rlkit.MAX_REQUEST_SAMPLES:
            raise HTTPException(400, f"A request generates at most {rlkit.MAX_REQUEST_SAMPLES} samples.")

        def poll() -> Row:
            self.require_version(body.version)
            new: dict[str, rlkit.SampleRequest] = {}
            for streamed in body.new:
                (prompt,), sampling = self.decode_request(streamed)
                replica = streamed.replica % self.args.data_parallel_size
                new |= {
                    f"{streamed.id}-{x}": rlkit.SampleRequest(prompt, sampling, x, replica) for x in range(sampling.n)
                }
            results = self.supervisor.send_command("poll", new, body.pending)[:: self.args.tensor_parallel_size]
            finished = {key: sample for _, samples in results for key, sample in samples.items()}
            accepted = [key for keys, _ in results for key in keys]
            return {"accepted": accepted, "finished": list(finished), **rlkit.encode_samples(list(finished.values()))}

        return await self.enqueue_job(poll)

    def require_version(self, version: str | None) -> None:
        if version not in (None, self.supervisor.version):
            raise HTTPException(409, f"Weight version {version} is not loaded.")

    def decode_request(self, body: GenerateRequest) -> tuple[list[Prompt], Sampling]:
        sample_count = len(body.prompts) * body.n
        if sample_count > rlkit.MAX_REQUEST_SAMPLES or sample_count * body.max_tokens > MAX_REQUEST_TOKENS:
            limits = f"{rlkit.MAX_REQUEST_SAMPLES} samples and {MAX_REQUEST_TOKENS} tokens"
            raise HTTPException(400, f"A request generates at most {limits}.")
        options = body.model_dump(include=set(Sampling.__dataclass_fields__), exclude_none=True)
        sampling = Sampling(**{"stop_ids": self.eos_ids, **options, "top_k": max(0, body.top_k or 0)})
        tokenizer = rlkit.get_tokenizer(self.processor)
        max_length = self.supervisor.max_model_len
        prompts = []
        for number, given in enumerate(body.prompts, 1):
            if isinstance(given, str):
                if rlkit.exceeds_token_limit(tokenizer, given, max_length):
                    raise HTTPException(400, f"Prompt {number} is too long: --max_model_len is {max_length}.")
                given = rlkit.WirePrompt(ids=rlkit.encode_texts(tokenizer, [given], [True])[0])
            if not given.ids or max(given.ids + sampling.stop_ids) >= self.vocab_size:
                raise HTTPException(400, f"Prompt {number} is empty, or a token is outside the vocabulary.")
            if len(given.ids) + body.max_tokens > max_length:
                lengths = f"{len(given.ids)} tokens and max_tokens is {body.max_tokens}"
                raise HTTPException(400, f"Prompt {number} has {lengths}, but --max_model_len is {max_length}.")
            if given.images and self.processor is tokenizer:
                raise HTTPException(400, f"Prompt {number} has an image, and {self.args.model} accepts only text.")
            prompts.append(Prompt(given.ids, given.seed, given.images, given.text))
        return prompts, sampling

    async def post_reset_prefix_cache(self) -> Response:
        return await self.enqueue_job(lambda: {"reset": bool(self.supervisor.send_command("reset_prefix_cache"))})

    async def enqueue_job(self, job: Callable[[], Row]) -> Response:
        """A slow job's response starts with one space per second of progress, which prevents proxy timeouts."""
        shared = self.supervisor.shared
        is_running = threading.Event()
        self.supervisor.require_ready()
        if self.queued_job_count >= MAX_QUEUED_REQUESTS:
            raise HTTPException(429, f"{MAX_QUEUED_REQUESTS} requests are already queued.")

        def run_job() -> tuple[str, int]:
            shared.is_cancelled.value = False
            is_running.set()
            try:
                self.supervisor.require_ready()
                return json.dumps(job()), 200
            except HTTPException as error:
                return json.dumps(format_error(error)), error.status_code
            finally:
                is_running.clear()

        async def stream_response() -> AsyncIterator[str]:
            try:
                while not future.done():
                    previous_time = shared.last_progress_time.value
                    await asyncio.wait([future], timeout=1)
                    yield " " if shared.last_progress_time.value != previous_time else ""
                yield future.result()[0]
            finally:  # if the job is unfinished, the client disconnected
                future.cancel()
                shared.is_cancelled.value |= is_running.is_set()

        def finish_job(_: object) -> None:
            self.queued_job_count -= 1

        self.queued_job_count += 1
        future = asyncio.wrap_future(self.supervisor.job_queue.submit(run_job))
        future.add_done_callback(finish_job)
        await asyncio.wait([future], timeout=1)
        if future.done():
            return Response(*future.result(), media_type="application/json")
        return StreamingResponse(stream_response(), media_type="application/json", headers={"X-Accel-Buffering": "no"})


def create_app(routes: Routes, api_key: str) -> ASGIApp:
    app = fastapi.FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MAX_BODY_BYTES)
    app.exception_handler(HTTPException)(lambda _, error: JSONResponse(format_error(error), error.status_code))
    app.exception_handler(ClientDisconnect)(lambda *_: Response(status_code=400))
    app.get("/health")(routes.get_health)
    app.get("/info")(routes.get_info)
    app.put("/uploads/{name}")(routes.put_upload)
    app.post("/weights")(routes.post_weights)
    app.post("/generate")(routes.post_generate)
    app.post("/poll")(routes.post_poll)
    app.post("/reset_prefix_cache")(routes.post_reset_prefix_cache)
    advice = "Send the header `Authorization: Bearer KEY`, with the server's RLKIT_API_KEY or ~/.config/rlkit/api_key."
    unauthorized = JSONResponse({"status": 401, "error": advice}, 401, {"WWW-Authenticate": "Bearer"})

    async def authenticate(scope: Scope, receive: Receive, send: Send) -> None:
        """Check the API key before reading any of the body."""
        scope["path"] = scope["path"].rstrip("/")
        authorization = dict(scope["headers"]).get(b"authorization", b"")
        is_allowed = scope["path"] == "/health" or secrets.compare_digest(authorization, f"Bearer {api_key}".encode())
        await (app if is_allowed else unauthorized)(scope, receive, send)

    return authenticate


# 5. CLI ###############################################################################################################


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser("rlkit-server", description=__doc__.splitlines()[0], allow_abbrev=False)

    def add_flag(name: str, description: str, **options: Any) -> None:
        parser.add_argument(*dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]), help=description, **options)

    def parse_count(text: str) -> int:
        return pydantic.TypeAdapter(pydantic.PositiveInt).validate_python(text)

    has_gpu = torch.cuda.is_available()
    boolean: Row = {"type": pydantic.TypeAdapter(bool).validate_python, "nargs": "?", "const": True}
    add_flag("model", "Hub id or directory.", required=True)
    add_flag("model_revision", "Branch, tag or commit of a Hub model.")
    add_flag("processor_kwargs", "Must equal the trainer's, as JSON.", type=json.loads, default={})
    add_flag("host", "Address to listen on. 0.0.0.0 accepts other machines.", default="127.0.0.1")
    add_flag("port", "0 selects a free port.", type=int, default=8000)
    add_flag("max_model_len", "Maximum prompt plus completion length. Default: what fits.", type=parse_count)
    add_flag("tensor_parallel_size", "GPUs per engine replica.", type=parse_count, default=1)
    add_flag("data_parallel_size", "Engine replicas.", type=parse_count, default=1)
    add_flag("gpu_memory_utilization", "vLLM's memory fraction of each GPU.", type=float, default=0.85)
    add_flag(
        "dtype", "Must equal the trainer's. auto: bfloat16 on Ampere or later.", choices=["auto", "bfloat16", "float32"]
    )
    add_flag("enforce_eager", "Disable compilation and CUDA graphs.", default=False, **boolean)
    add_flag("disable_custom_all_reduce", "Use NCCL's all-reduce.", default=False, **boolean)
    add_flag("use_vllm", "Generate with vLLM, not transformers. Default: true with a GPU.", default=has_gpu, **boolean)
    add_flag("trust_remote_code", "Allow code shipped with the model.", default=False, **boolean)
    add_flag("engine_kwargs", "Additional options for vllm.LLM, as JSON.", type=json.loads, default={})
    add_flag("stall_timeout", "Seconds without progress after which the engine is replaced.", type=float, default=120)
    args = parser.parse_args()
    bf16 = {"bfloat16": True, "float32": False}.get(args.dtype)
    args.dtype = rlkit.select_dtype(bf16, torch.device("cuda" if has_gpu else "cpu"))
    args.worker_count = args.tensor_parallel_size * args.data_parallel_size
    if args.use_vllm:
        rlkit.require_vllm()
        rlkit.check_engine_options(args.engine_kwargs)
    elif args.tensor_parallel_size > 1:
        parser.error("--tensor_parallel_size requires vLLM")
    if has_gpu and args.worker_count > torch.cuda.device_count():
        parser.error(f"this layout requires {args.worker_count} GPUs, and {torch.cuda.device_count()} are visible")
    return args


def serve(args: argparse.Namespace, directory: Path) -> str:
    host = args.host.strip("[]")
    listener = socket.create_server((host, args.port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    routes = Routes(args, directory)
    app = create_app(routes, rlkit.get_api_key())
    uvicorn_config = uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", timeout_keep_alive=75)
    threading.Thread(target=uvicorn.Server(uvicorn_config).run, args=[[listener]], daemon=True).start()
    url_host = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    print(f"rlkit-server: serving {args.model} at http://{url_host}:{listener.getsockname()[1]}", flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return routes.supervisor.supervise()


def main() -> None:
    try:
        args = parse_args()
        with tempfile.TemporaryDirectory(prefix="rlkit-server-") as directory:
            sys.exit(f"rlkit-server: {serve(args, Path(directory))}")
    except (rlkit.RunError, OSError, OverflowError) as error:
        sys.exit(f"rlkit-server: {error}")
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()
