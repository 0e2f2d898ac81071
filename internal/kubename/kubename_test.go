package kubename

import (
	"regexp"
	"strings"
	"testing"
)

// URLs hold these names, so the values here are for ever.
func TestNamesNeverChange(t *testing.T) {
	for _, c := range [][2]string{
		{ID("", "default", "web"), "web-ahtsoibrupyzro5y"},
		{ID("acme-", "team-a", "web.v2"), "acme-web-v2-cbjzfvofpsg3pwei"},
		{App("", "default", "web"), "web-5s2xtpwkq56vrfyq"},
		{Network("default", "web"), "web-pg7oqolblejmfq2o"},
		{Worker("node-1"), "node-1"},
		{Worker("ip-10-0-0-1.ec2.internal"), "ip-10-0-0-1-ec2-internal"},
	} {
		if c[0] != c[1] {
			t.Errorf("got %s, want %s", c[0], c[1])
		}
	}
}

func TestEveryObjectGetsAValidNameOfItsOwn(t *testing.T) {
	valid := regexp.MustCompile(`^[a-z0-9]([a-z0-9-]{0,55}[a-z0-9])?$`)
	long := strings.Repeat("a", 39) + "-" + strings.Repeat("b", 212)
	for _, prefix := range []string{"", "acme-", strings.Repeat("p", MaxPrefix-1), strings.Repeat("p", MaxPrefix)} {
		seen := map[string]bool{}
		for _, o := range [][2]string{{"a", "b-c"}, {"a-b", "c"}, {"a", "b.c"}, {"b", "b-c"}, {"a", long + "1"}, {"a", long + "2"}} {
			for _, name := range []string{ID(prefix, o[0], o[1]), App(prefix, o[0], o[1])} {
				if !valid.MatchString(name) || !strings.HasPrefix(name, prefix) || seen[name] {
					t.Errorf("%s/%s under %q is %s", o[0], o[1], prefix, name)
				}
				seen[name] = true
			}
		}
	}
}
