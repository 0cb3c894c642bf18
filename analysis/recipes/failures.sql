-- What failed, how often, and from when.
SELECT level, engine, outcome, error, count(*) AS requests, min(end_ns) / 1e9 AS first_at_s
FROM 'requests.parquet'
WHERE phase = 'measured' AND outcome NOT IN ('ok', 'cancelled', 'not_sent')
GROUP BY ALL
ORDER BY level, engine, requests DESC;
