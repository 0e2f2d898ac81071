package client

import (
	"bytes"
	"encoding/json"
	"errors"
	"strconv"
)

// The values of a sandbox's State, and of its or a port's Access.
const (
	Running = "running"
	Paused  = "paused"
	Public  = "public"
	Private = "private"
	// Internal is for a port alone, which only the sandboxes of its Network then reach.
	Internal = "internal"
)

// A Sandbox is one row of the sandboxes table. In a write, a zero field takes its default.
type Sandbox struct {
	ID         string `json:"id"`
	Project    string `json:"project,omitempty"` // written once; a write that names none keeps it
	Worker     string `json:"worker,omitempty"`  // required unless paused
	Target     string `json:"target,omitempty"`  // an IP address that the worker can dial; required unless paused
	State      string `json:"state,omitempty"`
	Generation uint64 `json:"generation,omitempty"` // rises by itself when Worker changes

	Ports    []Port `json:"ports"`
	AllPorts bool   `json:"all_ports"`
	Access   string `json:"access,omitempty"`
	// Token may be written in place of TokenSHA256, and is never read back.
	// A write that names neither keeps the sandbox's token.
	Token       string   `json:"token,omitempty"`
	TokenSHA256 string   `json:"token_sha256,omitempty"`
	SSHKeys     []string `json:"ssh_keys"`
	Domain      string   `json:"domain,omitempty"`
	App         string   `json:"app,omitempty"`

	IdleTimeout    int64  `json:"idle_timeout"` // seconds; 0 is never
	Wake           bool   `json:"wake"`
	MaxConnections int64  `json:"max_connections"`
	Labels         Labels `json:"labels"`

	// A write keeps these two if they are nil and 0. An empty AllowFrom admits all, and a [Patch] lifts either.
	AllowFrom []string `json:"allow_from,omitzero"`  // the visitors' networks
	RateLimit int64    `json:"rate_limit,omitempty"` // requests a second, on each edge

	// A write keeps these too if they are nil or empty, but Device only while Worker and Target stay. A [Patch] removes any.
	Egress  *Egress `json:"egress,omitempty"`
	Network string  `json:"network,omitempty"` // its sandboxes reach each other's ports as <id or app>.internal
	Device  string  `json:"device,omitempty"`  // the worker's tap or veth that alone may send from Target

	// The rest is filled in by the node, and ignored in a write.
	Life     string         `json:"life,omitempty"`    // new each time that the id is used again
	URLs     map[int]string `json:"urls"`              // by listed port
	Version  string         `json:"version,omitempty"` // for [IfMatch]
	Activity Activity       `json:"activity,omitzero"` // zero in the answer to a write
}

// Labels is a JSON object for the orchestrator's own use.
type Labels map[string]any

// UnmarshalJSON keeps numbers as [json.Number], so that large ones survive a read and a write.
func (l *Labels) UnmarshalJSON(data []byte) error {
	return unmarshalExact(data, (*map[string]any)(l))
}

func unmarshalExact(data []byte, v any) error {
	dec := json.NewDecoder(bytes.NewReader(data))
	dec.UseNumber()
	return dec.Decode(v)
}

// Activity is what has moved through a sandbox's ports. Times are Unix milliseconds, or 0 for never.
type Activity struct {
	BytesIn    uint64 `json:"bytes_in"` // towards the app
	BytesOut   uint64 `json:"bytes_out"`
	LastActive int64  `json:"last_active"`
	IdleSince  int64  `json:"idle_since"`
	WakeSince  int64  `json:"wake_since"`
	EgressIn   uint64 `json:"egress_in"` // towards the sandbox, on connections that it opened
	EgressOut  uint64 `json:"egress_out"`
}

// A Port is one entry of a sandbox's ports. With no options it travels as a bare number.
type Port struct {
	Port       PortNumber `json:"port"`
	TargetPort int        `json:"target_port,omitempty"`
	Access     string     `json:"access,omitempty"`
	Protocol   string     `json:"protocol,omitempty"` // http, h2c, https, tcp or ssh
	Host       string     `json:"host,omitempty"`     // Host header to send; {port} is expanded
	Origin     string     `json:"origin,omitempty"`   // sent in place of an Origin that is the public host; {port} is expanded
	User       string     `json:"user,omitempty"`     // login on an ssh port
	Wake       *bool      `json:"wake,omitempty"`
	KeepsAwake *bool      `json:"keeps_awake,omitempty"`
}

// portObject is a Port without its JSON methods.
type portObject Port

// MarshalJSON writes a number or an object.
func (p Port) MarshalJSON() ([]byte, error) {
	if p == (Port{Port: p.Port}) && p.Port != OtherPorts {
		return p.Port.MarshalJSON()
	}
	return json.Marshal(portObject(p))
}

// UnmarshalJSON reads a number or an object.
func (p *Port) UnmarshalJSON(data []byte) error {
	*p = Port{}
	if bytes.HasPrefix(data, []byte("{")) {
		return json.Unmarshal(data, (*portObject)(p))
	}
	return p.Port.UnmarshalJSON(data)
}

// A PortNumber is 1 to 65535, or [OtherPorts].
type PortNumber int

// OtherPorts, spelled "*" in JSON, marks the entry whose options apply to every
// port that is not listed, in a sandbox with AllPorts.
const OtherPorts PortNumber = -1

// MarshalJSON writes a number or "*".
func (n PortNumber) MarshalJSON() ([]byte, error) {
	if n == OtherPorts {
		return []byte(`"*"`), nil
	}
	return strconv.AppendInt(nil, int64(n), 10), nil
}

// UnmarshalJSON reads a number or "*".
func (n *PortNumber) UnmarshalJSON(data []byte) error {
	if string(data) == `"*"` {
		*n = OtherPorts
		return nil
	}
	number, err := strconv.ParseUint(string(data), 10, 16)
	if err != nil {
		return errors.New(`a port is a number up to 65535, or "*"`)
	}
	*n = PortNumber(number)
	return nil
}

// A Patch changes the fields of a sandbox that are not nil. An empty string resets its field to the default.
type Patch struct {
	Worker     *string `json:"worker,omitempty"`
	Target     *string `json:"target,omitempty"`
	State      *string `json:"state,omitempty"`
	Generation *uint64 `json:"generation,omitempty"`

	Ports       *[]Port   `json:"ports,omitempty"`
	AllPorts    *bool     `json:"all_ports,omitempty"`
	Access      *string   `json:"access,omitempty"`
	Token       *string   `json:"token,omitempty"`
	TokenSHA256 *string   `json:"token_sha256,omitempty"`
	SSHKeys     *[]string `json:"ssh_keys,omitempty"`
	Domain      *string   `json:"domain,omitempty"`
	App         *string   `json:"app,omitempty"`

	IdleTimeout    *int64  `json:"idle_timeout,omitempty"`
	Wake           *bool   `json:"wake,omitempty"`
	MaxConnections *int64  `json:"max_connections,omitempty"`
	Labels         *Labels `json:"labels,omitempty"` // replaces them all

	AllowFrom *[]string `json:"allow_from,omitempty"`
	RateLimit *int64    `json:"rate_limit,omitempty"`

	Egress  *Egress `json:"egress,omitempty"` // replaces the whole policy
	Network *string `json:"network,omitempty"`
	Device  *string `json:"device,omitempty"`
}

// A Spread says how far a write had come when the node answered. It is empty without [Wait].
type Spread struct {
	Pending     []string `json:"pending,omitzero"`     // live nodes that had not acted on it in time
	Unreachable []string `json:"unreachable,omitzero"` // nodes that will get it when they return
}

// A Written is the answer to a write of a sandbox.
type Written struct {
	Sandbox
	Spread
}

// A Filter selects sandboxes. Its zero value selects the first page of all.
type Filter struct {
	Project string
	Worker  string
	Label   string // "key" or "key=value"
	After   string // the Next of the page before
	Limit   int    // per page; 0 takes the node's default
}

// A Page is some sandboxes, in order of id.
type Page struct {
	Sandboxes []Sandbox `json:"sandboxes"`
	Next      string    `json:"next"`   // empty on the last page
	Cursor    string    `json:"cursor"` // events go on from here; keep the first page's
}
