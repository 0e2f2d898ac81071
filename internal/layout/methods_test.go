package layout

import (
	"errors"
	"go/ast"
	"go/build"
	"go/parser"
	"go/token"
	"go/types"
	"io/fs"
	"maps"
	"path/filepath"
	"strings"
	"testing"
)

// maxMethods is where a type has come to hold a second job. Give that job a type, with the state that only it uses.
const maxMethods = 40

// apiClient has a method for each route, and no state to divide.
const apiClient = "catalog/client.Client"

func TestNoTypeHasTooManyMethods(t *testing.T) {
	tree := newSourceTree(t, root)
	for _, folder := range []string{"catalog", "edge", "forwarder", "node"} {
		counts := tree.methodCounts(folder)
		if len(counts) == 0 {
			t.Errorf("%s has no types", folder)
		}
		for name, count := range counts {
			if count > maxMethods && name != apiClient {
				t.Errorf("%s has %d methods, with those that it embeds; the most is %d", name, count, maxMethods)
			}
		}
	}
}

func TestEmbeddingHidesNoMethods(t *testing.T) {
	got := newSourceTree(t, "testdata").methodCounts("methods")
	want := map[string]int{"methods.whole": 4, "methods.near": 1, "methods/part.Far": 2}
	if !maps.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

// A sourceTree type-checks the declarations of the module's packages, as they are built for Linux. It loads
// nothing from outside the module, which keeps it quick, and leaves out the methods of an embedded net.Conn.
type sourceTree struct {
	t        *testing.T
	root     string
	build    build.Context
	files    *token.FileSet
	packages map[string]*types.Package
}

func newSourceTree(t *testing.T, root string) *sourceTree {
	s := &sourceTree{t: t, root: root, build: build.Default, files: token.NewFileSet(), packages: map[string]*types.Package{}}
	s.build.GOOS = "linux"
	return s
}

// Import implements [types.Importer].
func (s *sourceTree) Import(path string) (*types.Package, error) {
	folder, ours := strings.CutPrefix(path, module)
	if !ours {
		return nil, errors.New("outside the module")
	}
	return s.load(folder), nil
}

// load returns an empty package for a folder that has no code.
func (s *sourceTree) load(folder string) *types.Package {
	if pkg, ok := s.packages[folder]; ok {
		return pkg
	}
	found, err := s.build.ImportDir(filepath.Join(s.root, folder), 0)
	if _, empty := errors.AsType[*build.NoGoError](err); err != nil && !empty {
		s.t.Fatal(err)
	}
	var files []*ast.File
	for _, name := range found.GoFiles {
		file, err := parser.ParseFile(s.files, filepath.Join(found.Dir, name), nil, parser.SkipObjectResolution)
		if err != nil {
			s.t.Fatal(err)
		}
		files = append(files, file)
	}
	config := types.Config{Importer: s, IgnoreFuncBodies: true, Error: func(error) {}}
	s.packages[folder], _ = config.Check(module+folder, s.files, files, nil) // it misses the outside imports, and goes on
	return s.packages[folder]
}

// methodCounts returns the size of the method set of each type in or under a folder.
func (s *sourceTree) methodCounts(top string) map[string]int {
	counts := map[string]int{}
	err := filepath.WalkDir(filepath.Join(s.root, top), func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() {
			return err
		}
		if entry.Name() == "testdata" {
			return fs.SkipDir
		}
		folder := strings.TrimPrefix(filepath.ToSlash(path), s.root+"/")
		scope := s.load(folder).Scope()
		for _, name := range scope.Names() {
			if declared, ok := scope.Lookup(name).(*types.TypeName); ok && !declared.IsAlias() {
				holder := declared.Type()
				if !types.IsInterface(holder) {
					holder = types.NewPointer(holder)
				}
				counts[folder+"."+name] = types.NewMethodSet(holder).Len()
			}
		}
		return nil
	})
	if err != nil {
		s.t.Fatal(err)
	}
	return counts
}
