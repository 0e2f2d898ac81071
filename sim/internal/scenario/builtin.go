package scenario

import (
	"embed"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"
)

//go:embed builtin/*.toml
var builtin embed.FS

// Builtins lists the names of the scenarios that ship with the program.
func Builtins() []string {
	entries, _ := builtin.ReadDir("builtin") // embedded, so it is there
	names := make([]string, len(entries))
	for i, entry := range entries {
		names[i] = strings.TrimSuffix(entry.Name(), ".toml")
	}
	slices.Sort(names)
	return names
}

// Builtin returns the text of a built-in scenario.
func Builtin(name string) ([]byte, error) {
	text, err := builtin.ReadFile("builtin/" + name + ".toml")
	if err != nil {
		return nil, fmt.Errorf("no built-in scenario is named %q: %s", name, suggest(name, Builtins()))
	}
	return text, nil
}

// Open reads the file at a path or, where there is none, the built-in scenario of that name.
func Open(name string) (*Scenario, error) {
	text, errFile := readFile(name)
	if errFile == nil {
		return Parse(name, text)
	}
	text, errBuiltin := Builtin(name)
	switch {
	case errBuiltin == nil:
		return Parse(name, text)
	case errors.Is(errFile, fs.ErrNotExist) && !strings.ContainsAny(name, "./"):
		return nil, fmt.Errorf("there is no such file, and %w", errBuiltin)
	}
	return nil, errFile
}

func readFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, maxFileSize+1))
}
