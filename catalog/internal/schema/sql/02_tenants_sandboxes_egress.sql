-- What sandboxes may reach. The node checks a policy's rules when it drains a write.

-- NULL is none. The default means "as it was", so a REPLACE that does not know the column keeps its value.
ALTER TABLE sandboxes ADD COLUMN egress TEXT DEFAULT '' CONSTRAINT "egress: must be a JSON object of at most 16 KiB, whose default is deny or allow"
  CHECK (egress IS NULL OR egress = '' OR length(CAST(egress AS BLOB)) <= 16384
    AND iif(json_valid(egress), coalesce(json_extract(egress, '$.default') IN ('deny', 'allow'), 0), 0));
ALTER TABLE sandboxes ADD COLUMN network TEXT DEFAULT '' CONSTRAINT "network: must be 1 to 57 of a-z, 0-9 and inner hyphens"
  CHECK (length(network) <= 57 AND network NOT GLOB '*[^a-z0-9-]*' AND network = trim(network, '-'));
ALTER TABLE sandboxes ADD COLUMN device TEXT DEFAULT '' CONSTRAINT "device: must be the name of a network device"
  CHECK (length(device) <= 15 AND device NOT GLOB '*[^A-Za-z0-9._-]*'
    OR length(device) <= 33 AND substr(device, 1, length(device) - 18) NOT GLOB '*[^A-Za-z0-9._-]*'
    AND device GLOB '?*/[0-9a-f][0-9a-f]:[0-9a-f][0-9a-f]:[0-9a-f][0-9a-f]:[0-9a-f][0-9a-f]:[0-9a-f][0-9a-f]:[0-9a-f][0-9a-f]');
UPDATE sandboxes SET egress = NULL, network = NULL, device = NULL;
CREATE INDEX _sandboxes_by_network ON sandboxes (network, project) WHERE network IS NOT NULL;
CREATE INDEX _sandboxes_with_secrets ON sandboxes (project) WHERE instr(egress, '"secrets"');

ALTER TABLE projects ADD COLUMN egress TEXT CONSTRAINT "egress: must be a JSON object of at most 16 KiB, whose default is deny or allow"
  CHECK (egress IS NULL OR length(CAST(egress AS BLOB)) <= 16384
    AND iif(json_valid(egress), coalesce(json_extract(egress, '$.default') IN ('deny', 'allow'), 0), 0));

-- This is version 1's view, but that an internal port has no URL.
DROP VIEW routes;
CREATE VIEW routes (sandbox, port, url, worker, region, access, state) AS
SELECT s.id, iif(p.type = 'object', json_extract(p.value, '$.port'), p.value) AS number,
  iif(iif(p.type = 'object', json_extract(p.value, '$.access'), NULL) = 'internal', NULL, 'https://') || iif(d.dialect = 'fly' AND p.key = (
      SELECT min(key) FROM json_each(s.ports) WHERE iif(type = 'object', json_extract(value, '$.port'), 0) <> '*'
    ), '', iif(p.type = 'object', json_extract(p.value, '$.port'), p.value) || '-')
    || s.id || '.' || d.name || (SELECT url_port FROM _meta),
  s.worker, (SELECT region FROM nodes WHERE name = s.worker),
  coalesce(iif(p.type = 'object', json_extract(p.value, '$.access'), NULL), s.access), s.state
FROM sandboxes s JOIN json_each(s.ports) p
LEFT JOIN domains d ON d.name = coalesce(s.domain, (SELECT first_domain FROM _meta))
WHERE number <> '*';
