"""D-Wave's solver API on loopback, in front of a simulated chip that enforces the documented limits."""

import base64
import json
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlparse

import dimod
import numpy as np
from dwave.cloud.testing.mocks import qpu_problem_timing_data

from coldbelief.annealing import SimulatedChip
from coldbelief.errors import ChipError

TOKEN = "DEV-secret-0123456789abcdef"
NAME = "Fake_system1"


def encode(values, dtype):
    return base64.b64encode(np.asarray(values, dtype).tobytes()).decode()


class FakeSolver(ThreadingHTTPServer):
    """``faults`` maps the number of a submission, from 1, to what goes wrong with it; ``"*"`` is all of them."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.chip, self.dead = SimulatedChip("dw2x", seed=0), set()
        self.faults, self.status, self.garbage = {}, "ONLINE", False
        self.n_requests = self.n_submissions = 0
        self.problems, self.answers, self.billed, self.lock = [], {}, 0.0, threading.Lock()

    @property
    def qubits(self):
        return [qubit for qubit in self.chip.nodelist if qubit not in self.dead]

    @property
    def couplers(self):
        return [edge for edge in self.chip.edgelist if self.dead.isdisjoint(edge)]

    @property
    def identity(self):
        return {"name": NAME, "version": {"graph_id": f"graph{len(self.dead)}"}}

    def description(self):
        properties = self.chip.properties | {
            "chip_id": NAME,
            "category": "qpu",
            "qubits": self.qubits,
            "couplers": self.couplers,
            "supported_problem_types": ["ising", "qubo"],
            "problem_timing_data": qpu_problem_timing_data("2000q"),
            "parameters": dict.fromkeys(["num_reads", "auto_scale", "answer_mode", "annealing_time"], ""),
        }
        return {
            "identity": self.identity,
            "status": self.status,
            "avg_load": 0.1,
            "description": "",
            "properties": properties,
        }

    def solve(self, problem, fault):
        number = str(len(self.problems))
        self.problems.append(problem)
        if fault == "cancelled":
            return {"id": number, "status": "CANCELLED"}
        if fault == "never":
            return {"id": number, "status": "PENDING"}
        if fault == "rejected":
            return {"error_code": 400, "error_msg": f"Quota exceeded for {TOKEN}"}
        if self.status != "ONLINE":
            return {"id": number, "status": "FAILED", "error_message": "Solver is offline"}
        if problem["solver"] != self.identity:
            return {"error_code": 400, "error_msg": "The solver's version does not exist"}
        try:
            self.answers[number] = {
                "id": number,
                "status": "COMPLETED",
                "type": "ising",
                "answer": self.anneal(problem),
            }
        except ChipError as error:
            return {"id": number, "status": "FAILED", "error_message": str(error)}
        return {"id": number, "status": "PENDING"} if fault == "slow" else self.answers[number]

    def anneal(self, problem):
        linear, quadratic = (np.frombuffer(base64.b64decode(problem["data"][part])) for part in ("lin", "quad"))
        h = {qubit: bias for qubit, bias in zip(self.qubits, linear, strict=True) if not np.isnan(bias)}
        J = dict(zip(((u, v) for u, v in self.couplers if u in h and v in h), quadratic, strict=True))
        options = {"auto_scale": True, "answer_mode": "histogram", **problem["params"]}
        answer = self.chip.sample(dimod.BQM.from_ising(h, J), **options)
        spins = np.ones_like(answer.record.sample) if self.garbage else answer.record.sample
        self.billed += answer.info["timing"]["qpu_access_time"] / 1e6
        return {
            "format": "qp",
            "num_variables": self.chip.properties["num_qubits"],
            "active_variables": encode(list(answer.variables), "<i4"),
            "energies": encode(answer.record.energy, "<f8"),
            "num_occurrences": encode(answer.record.num_occurrences, "<i4"),
            "solutions": encode(np.packbits(spins > 0, axis=1), np.uint8),
            "timing": answer.info["timing"],
        }


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, content, code=200):
        body = json.dumps(content).encode()
        self.send_response(code)
        self.send_header("Content-Type", self.headers["Accept"] if code == 200 else "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def authorised(self):
        self.server.n_requests += 1
        if self.headers["X-Auth-Token"] != TOKEN:
            self.reply({"error_code": 401, "error_msg": f"Bad token {self.headers['X-Auth-Token']}"}, 401)
        return self.headers["X-Auth-Token"] == TOKEN

    def do_GET(self):
        if not self.authorised():
            return
        url, answers = urlparse(self.path), self.server.answers
        kind, *rest = url.path.strip("/").split("/")[1:]
        if kind == "solvers" and rest[1:] not in ([], [NAME]):
            self.reply({"error_code": 404, "error_msg": "No such solver"}, 404)
        elif kind == "solvers":
            self.reply(self.server.description() if rest[1:] else [self.server.description()])
        elif rest:
            self.reply(answers[rest[0]])
        else:
            numbers = parse_qs(url.query)["id"][0].split(",")
            self.reply(
                [{"id": number, "status": "COMPLETED" if number in answers else "PENDING"} for number in numbers]
            )

    def do_POST(self):
        problems = json.loads(zlib.decompress(self.rfile.read(int(self.headers["Content-Length"]))))
        if not self.authorised():
            return
        server = self.server
        with server.lock:
            server.n_submissions += 1
            fault = server.faults.get(server.n_submissions, server.faults.get("*"))
            if fault == "offline":
                server.status = "OFFLINE"
            if fault == "new graph":
                server.dead |= set(server.qubits[::40])
            if isinstance(fault, int):
                self.reply({"error_code": fault, "error_msg": f"Trouble with {TOKEN}"}, fault)
            elif fault != "dropped":
                self.reply([server.solve(problem, fault) for problem in problems])
