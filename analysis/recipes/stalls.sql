-- The ten longest pauses inside an answer. `abreast explain RUN REQUEST_ID` says why each came about.
SELECT engine, request_id,
       (time_ns - lag(time_ns) OVER (PARTITION BY request_id ORDER BY time_ns)) / 1e6 AS gap_ms,
       time_ns / 1e9 AS ended_at_s
FROM 'tokens.parquet'
ORDER BY gap_ms DESC NULLS LAST
LIMIT 10;
