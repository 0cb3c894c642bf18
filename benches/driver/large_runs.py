"""Makes large run folders by repeating a few seconds of a real one, end to end."""

import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

EXAMPLE_METRICS = Path(__file__).resolve().parents[2] / "traces/example/metrics.parquet"
SECOND_NS = 10**9
# As abreast writes them.
ROW_GROUP_ROWS = 1 << 16

REQUEST_TIMES = ("due", "connected", "sent", "first_event", "first_token", "last_token", "end")
REQUEST_NUMBER = "split_part(request_id, '.', 4)::BIGINT + copy * $requests"
REQUEST_ID = f"regexp_replace(request_id, '[0-9]+$', '') || ({REQUEST_NUMBER}) AS request_id"


def query(sql: str, parameters: Mapping[str, object]) -> pa.Table:
    rows = duckdb.sql(sql, params=parameters)
    assert rows is not None
    return rows.to_arrow_table()


def write(path: Path, schema: pa.Schema, parts: Iterable[pa.Table]) -> None:
    times = {name: "DELTA_BINARY_PACKED" for name in schema.names if name.endswith("_ns")}
    with pq.ParquetWriter(
        path,
        schema,
        compression="zstd",
        column_encoding=times,
        use_dictionary=[name for name in schema.names if name not in times],
        write_statistics=list(times),
    ) as writer:
        for part in parts:
            writer.write_table(part.cast(schema), row_group_size=ROW_GROUP_ROWS)


def repeat_scrapes(source: Path, start_ns: int, seconds: int) -> Iterable[pa.Table]:
    """One scrape a second of every series in `source`. Counters keep rising across copies."""
    scrapes = query(
        """WITH numbered AS (
               SELECT *, row_number() OVER series - 1 AS scrape,
                      sum(coalesce(increase, 0)) OVER series AS total
               FROM read_parquet($source)
               WINDOW series AS (PARTITION BY engine, source_name, labels ORDER BY time_ns)),
           shortest AS (
               SELECT min(scrapes) AS scrapes
               FROM (SELECT max(scrape) AS scrapes FROM numbered GROUP BY engine))
           SELECT engine, (scrape - 1) * $second + $start AS time_ns, name, source_name, labels,
                  if(increase IS NULL, value, total) AS value, increase, rate, scrapes,
                  coalesce(sum(increase) OVER (PARTITION BY engine, source_name, labels), 0) AS rise
           FROM numbered, shortest WHERE scrape BETWEEN 1 AND scrapes
           ORDER BY scrape, engine, source_name, labels""",
        {"source": str(source), "start": start_ns, "second": SECOND_NS},
    )
    period = scrapes["scrapes"][0].as_py()
    rows = scrapes.drop_columns(["scrapes", "rise"])
    copies = []
    for copy in range(seconds // period + 1):
        times = pc.add(rows["time_ns"], copy * period * SECOND_NS)
        values = pc.add(rows["value"], pc.multiply(scrapes["rise"], copy))
        shifted = rows.set_column(1, "time_ns", times).set_column(5, "value", values)
        copies.append(shifted.filter(pc.less_equal(times, start_ns + seconds * SECOND_NS)))
        if sum(map(len, copies)) >= ROW_GROUP_ROWS:
            yield pa.concat_tables(copies)
            copies = []
    if copies:
        yield pa.concat_tables(copies)


def repeat_run(source: Path, out: Path, copies: int, with_real_metrics: bool) -> None:
    """`source` has one open-loop level, and the example's engine names."""
    duckdb.execute("SET enable_progress_bar = false")
    out.mkdir(parents=True)
    shutil.copytree(source / "logs", out / "logs")
    manifest = json.loads((source / "manifest.json").read_text())
    period_ns = manifest["levels"][0]["duration_ns"]
    seconds = period_ns * copies // SECOND_NS
    manifest["levels"][0]["duration_ns"] = period_ns * copies
    manifest["workloads"][0]["window"]["duration"] = f"{seconds}s"
    (out / "manifest.json").write_text(json.dumps(manifest, indent=2))

    passes = pq.read_table(source / "passes.parquet")
    for column in ("window_end_ns", "end_ns"):
        position = passes.schema.get_field_index(column)
        later = pc.add(passes[column], period_ns * (copies - 1))
        passes = passes.set_column(position, passes.field(column), later)
    write(out / "passes.parquet", passes.schema, [passes])

    requests = pq.read_metadata(source / "requests.parquet").num_rows // len(passes)
    request_times = ", ".join(f"{name}_ns + copy * $period AS {name}_ns" for name in REQUEST_TIMES)
    queries = {
        "requests.parquet": f"""
            SELECT rows.* REPLACE ({request_times}, {REQUEST_NUMBER} AS "index", {REQUEST_ID})
            FROM read_parquet($source) rows, range($copies) copies(copy)
            ORDER BY engine, copy, rows.due_ns""",
        "tokens.parquet": f"""
            SELECT rows.* EXCLUDE (file_row_number)
                   REPLACE (time_ns + copy * $period AS time_ns, {REQUEST_ID})
            FROM read_parquet($source, file_row_number = true) rows, range($copies) copies(copy)
            ORDER BY copy, file_row_number""",
    }
    for name, sql in queries.items():
        values = {"copies": copies, "period": period_ns, "requests": requests}
        rows = query(sql, values | {"source": str(source / name)})
        write(out / name, pq.read_schema(source / name), [rows])

    own_metrics = source / "metrics.parquet"
    metrics = EXAMPLE_METRICS if with_real_metrics else own_metrics
    scrapes = repeat_scrapes(metrics, passes["start_ns"][0].as_py(), seconds)
    write(out / "metrics.parquet", pq.read_schema(own_metrics), scrapes)
