package policy

import "fmt"

// A Source says whose rule decided.
type Source string

// The sources, which are also the values of a metric's label.
const (
	ByRow      Source = "row"
	ByProject  Source = "project"
	ByWorker   Source = "worker"   // egress.default
	ByInternal Source = "internal" // egress.private does not list the address
)

// What [Verdict.Rule] holds if no entry of a list decided.
const (
	DefaultRule  = "default"
	InternalRule = "internal address" // no rule names it
	OddNameRule  = "malformed name"
)

// A Verdict says whether something may leave, and why.
type Verdict struct {
	Allowed  bool
	Reported bool // allowed only because the policy that would refuse it is in report mode
	By       Source
	Rule     string // that decided, as written
	Add      string // the entry of allow that is missing, if one would help
}

// String is a sentence for whoever meets the verdict. It holds nothing that a sandbox sent but a well-formed name.
func (v Verdict) String() string {
	whose := "the sandbox's policy"
	switch v.By {
	case ByProject:
		whose = "the project's policy"
	case ByWorker:
		whose = "the worker's egress.default"
	}
	outcome := "refused"
	switch {
	case v.Reported:
		outcome = "let through in report mode, and otherwise refused"
	case v.Allowed:
		outcome = "allowed"
	}
	var text string
	switch {
	case v.By == ByInternal:
		return "refused: the address is internal, and the worker's egress.private does not list it"
	case v.Rule == OddNameRule:
		text = outcome + ": the name is malformed"
	case v.Rule == InternalRule:
		text = outcome + ": the address is internal, and " + whose + " does not name it"
	case v.By == ByWorker:
		text = outcome + " by " + whose
	case v.Rule == DefaultRule:
		text = outcome + " by the default of " + whose
	default:
		text = fmt.Sprintf("%s by the rule %q of %s", outcome, v.Rule, whose)
	}
	switch {
	case v.Add == "":
		return text
	case v.By == ByProject:
		return fmt.Sprintf("%s; to allow it, add %q to the project's egress.allow", text, v.Add)
	}
	return fmt.Sprintf("%s; to allow it, add %q to the sandbox's egress.allow", text, v.Add)
}
