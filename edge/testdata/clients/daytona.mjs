// Drives the Daytona SDK against an edge. See daytona_test.go, which stands in for the control plane and the daemon.
import assert from 'node:assert/strict'
import dns from 'node:dns'
import { Daytona } from '@daytonaio/sdk'

// The test's names are in no DNS, and nothing but loopback is to be reached.
dns.lookup = (_name, options, done = options) =>
  options.all ? done(null, [{ address: '127.0.0.1', family: 4 }]) : done(null, '127.0.0.1', 4)

const attach = (apiKey) => new Daytona({ apiKey, apiUrl: process.argv[2], target: 'here', useDeprecatedPolling: true }).get('box')

const sandbox = await attach('account-key')
assert.equal((await sandbox.process.executeCommand('echo hello')).result, 'ran echo hello')
assert.equal((await sandbox.fs.downloadFile('/home/daytona/notes.txt')).toString(), 'the text of /home/daytona/notes.txt')

const { url, token } = await sandbox.getPreviewLink(3000)
assert.equal(await (await fetch(url, { headers: { 'x-daytona-preview-token': token } })).text(), 'the app')
assert.equal((await fetch(url)).status, 401)

await assert.rejects((await attach('another-account')).process.executeCommand('id'), { statusCode: 401 })

console.log('done')
process.exit()
