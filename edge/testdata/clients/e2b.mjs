// Drives the e2b SDK against the edge that E2B_SANDBOX_URL names. See e2b_test.go.
import assert from 'node:assert/strict'
import { randomBytes } from 'node:crypto'
import { Sandbox } from 'e2b'

// Sandbox.connect would ask E2B's control plane for these values; that is the orchestrator's part.
const attach = (sandboxId, envdAccessToken = `${sandboxId}-daemon`) =>
  new Sandbox({ sandboxId, envdAccessToken, envdVersion: '0.4.0', sandboxDomain: 'e2b.test' })

const sandbox = attach('running')
assert.equal(await sandbox.isRunning(), true)
assert.equal(await attach('missing').isRunning(), false)
assert.equal(await attach('paused').isRunning(), false)
await assert.rejects(attach('restarting').isRunning(), /503/)
await assert.rejects(attach('running', 'wrong').isRunning(), /403/)
await assert.rejects(attach('running', '').commands.run('id'), /permission_denied|403/)

await sandbox.files.write('/home/user/héllo world.txt', 'through the mesh')
assert.equal(await sandbox.files.read('/home/user/héllo world.txt'), 'through the mesh')
const large = new Uint8Array(randomBytes(1 << 20))
await sandbox.files.write('/large', large.buffer)
assert.ok(Buffer.from(await sandbox.files.read('/large', { format: 'bytes' })).equals(large))

const command = await sandbox.commands.run('read line', { background: true, stdin: true })
await sandbox.commands.sendStdin(command.pid, 'line\n')
assert.equal((await command.wait()).stdout, 'heard')

console.log('done')
process.exit()
