"""Batches of graphs: the graph, the node, the field as users write it, and a line of theirs."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.loader import DataLoader as GraphLoader
from torch_geometric.nn import GCNConv

from lightning_gradguard import GradGuard
from tests.harness import Model, fit


def graph(n):
    return Data(x=torch.rand(5 + n, 4), edge_index=torch.randint(5, (2, 12)), weight=torch.rand(12), name=f"mol{n}")


def hetero(n):
    data = HeteroData()
    data["paper"].x, data["author"].x = torch.rand(5 + n, 4), torch.rand(3, 4)
    data["author", "wrote", "paper"].edge_index = torch.randint(3, (2, 6))
    return data


def convolving():
    return Model(lambda model, batch: model.net(batch.x, batch.edge_index).square().mean(), net=GCNConv(4, 1))


def relating():
    return Model(lambda model, batch: model.net(batch["paper"].x).mean() + batch["wrote"].edge_index.sum())


@pytest.mark.parametrize("make", [GraphLoader, lambda *a, **k: DataLoader(*a, collate_fn=Batch.from_data_list, **k)])
def test_graph_and_node_are_named(make, capsys):
    graphs = [graph(n) for n in range(12)]
    graphs[6].x[3, 1] = torch.nan
    finding = fit(convolving(), make(graphs, 4, shuffle=True), GradGuard(record_fields="name")).only("nonfinite_input")
    (record,), printed = finding.records, capsys.readouterr().err
    assert (record["index"], record["fields"], record["position"]) == (6, {"name": "mol6"}, "node 3, column 1")
    assert finding.evidence["field"] == "batch.x" and f"graph {record['row']} of the batch" in printed
    assert finding.related[0].file == __file__ and "_propagate_" not in printed and "triage" not in printed


def test_op_on_the_nodes_of_one_graph():
    graphs = [graph(n) for n in range(12)]
    graphs[6].x[3, 1] = -1
    model = Model(lambda model, batch: model.net(batch.x.log()).mean())  # origin
    assert fit(model, GraphLoader(graphs, 4)).located("nonfinite_forward").records[0]["index"] == 6


def test_heterogeneous_graph():
    graphs = [hetero(n) for n in range(8)]
    graphs[6]["paper"].x[3, 1] = torch.nan
    finding = fit(relating(), GraphLoader(graphs, 4)).only("nonfinite_input")
    assert (finding.evidence["field"], finding.records[0]["index"]) == ("batch['paper'].x", 6)


def test_graphs_that_are_packed_by_hand():
    def pack(graphs):
        owners = torch.repeat_interleave(torch.tensor([len(nodes) for nodes in graphs]))
        return {"nodes": torch.cat(graphs), "batch": owners}

    graphs = [torch.rand(3 + n, 4) for n in range(8)]
    graphs[6][2, 0] = torch.nan
    model = Model(lambda model, batch: model.net(batch["nodes"]).mean())
    (record,) = fit(model, DataLoader(graphs, 4, collate_fn=pack)).only("nonfinite_input").records
    assert (record["row"], record["index"], record["position"]) == (2, 6, "node 2, column 0")


@pytest.mark.slow
@pytest.mark.parametrize(("make", "build"), [(graph, "convolving"), (hetero, "relating")])
def test_replay_rebuilds_the_batch_in_a_new_process(make, build):
    graphs = [make(n) for n in range(8)]
    graphs[6].node_stores[0].x[3, 1] = torch.nan
    assert fit(globals()[build](), GraphLoader(graphs, 4), GradGuard(save_repro=True, report_dir="found")).alarms
    command = ["replay", Path("found").absolute(), "--model", f"{__name__}:{build}"]
    done = subprocess.run(
        [sys.executable, "-m", "lightning_gradguard", *command],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "the failure recurs: nonfinite_input" in done.stdout, done.stdout + done.stderr
