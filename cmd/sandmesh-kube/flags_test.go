package main

import (
	"errors"
	"os"
	"strings"
	"testing"

	"github.com/spf13/pflag"
)

func TestMistakesOnTheCommandLineAreNamed(t *testing.T) {
	for args, want := range map[string]string{
		"":                                    "--namespace default",
		"run":                                 "only flags",
		"--namespaces a":                      "unknown flag",
		"--namespace a=":                      `"a=" is not NAME`,
		"--namespace a --namespace a=acme":    "a is given twice",
		"--namespace a --cluster A/B":         "--cluster",
		"--namespace a --domain acme=x.test":  `no --namespace is in the project "acme"`,
		"--namespace a --domain https://x":    "is not DOMAIN",
		"--namespace a --domain x.test,y.com": "are for the same sandboxes",
		"--namespace * --api http://x.test":   "--api must be",
		"--namespace * --api https://x.test":  "--api-key-file",
	} {
		cmd := command()
		cmd.SetArgs(append([]string{}, strings.Fields(args)...))
		if err := cmd.Execute(); !errors.As(err, new(usageError)) || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", args, err, want)
		}
	}
}

func TestTheManualNamesEveryFlag(t *testing.T) {
	manual, err := os.ReadFile("../../docs/guides/kubernetes.md")
	if err != nil {
		t.Fatal(err)
	}
	command().Flags().VisitAll(func(f *pflag.Flag) {
		if !strings.Contains(string(manual), "| `--"+f.Name+" ") {
			t.Errorf("the manual's table lacks --%s", f.Name)
		}
	})
}
