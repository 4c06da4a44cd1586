CREATE TABLE sale AS WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 150000) SELECT i AS id, i * 7919 % 997 AS shop, (i * 104729 % 10007) / 100.0 AS price, date('2020-01-01', '+' || (i * 31 % 1400) || ' days') AS day, json_object('colour', i % 11, 'tags', json_array(i % 3, i % 5)) AS extra FROM n;
SELECT strftime('%Y-%m', day), count(DISTINCT shop), round(avg(price), 2) FROM sale GROUP BY 1 ORDER BY 3 DESC;
SELECT sum(place), round(max(moving), 2) FROM (SELECT rank() OVER (PARTITION BY shop ORDER BY price) AS place, avg(price) OVER (ORDER BY id ROWS 20 PRECEDING) AS moving FROM sale);
SELECT json_extract(extra, '$.colour'), sum(tag.value) FROM sale, json_each(extra, '$.tags') AS tag GROUP BY 1;
SELECT count(*), length(group_concat(printf('%08.2f', price))) FROM sale WHERE replace(day, '-', '') GLOB '*[13]0*';
SELECT count(*) FROM sale a JOIN sale b ON a.shop = b.shop AND a.day = b.day AND a.id < b.id + 5;
SELECT count(*) FROM (SELECT shop, price FROM sale WHERE id % 2 EXCEPT SELECT shop, price FROM sale WHERE id % 3 = 0);
