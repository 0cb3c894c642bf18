-- The same request on two engines: how often each answered it first, and by what factor.
WITH answered AS (
    SELECT level, repeat, index, engine, end_ns - sent_ns AS took_ns
    FROM 'requests.parquet'
    WHERE phase = 'measured' AND outcome = 'ok'
)
SELECT level, a.engine, b.engine AS other, count(*) AS requests,
       count(*) FILTER (a.took_ns < b.took_ns) AS sooner,
       median(b.took_ns / a.took_ns) AS times_as_fast
FROM answered a JOIN answered b USING (level, repeat, index)
WHERE a.engine < b.engine
GROUP BY ALL
ORDER BY level, a.engine, other;
