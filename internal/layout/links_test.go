package layout

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

var relativeLink = regexp.MustCompile(`\]\(([^):#\s]+)(#[^)]*)?\)`)

func TestManualIsWhollyLinked(t *testing.T) {
	pages, err := filepath.Glob(root + "/docs/*/*.md")
	if err != nil || len(pages) == 0 {
		t.Fatalf("found no pages: %v", err)
	}
	pages = append(pages, root+"/docs/contributing.md", root+"/docs/performance.md")
	readme := root + "/README.md"
	for _, page := range append(pages, readme) {
		for _, link := range relativeLink.FindAllStringSubmatch(read(t, page), -1) {
			if _, err := os.Stat(filepath.Join(filepath.Dir(page), link[1])); err != nil {
				t.Errorf("%s links to %s, which does not exist", filepath.Base(page), link[1])
			}
		}
	}
	for _, page := range pages {
		if name := page[strings.LastIndex(page, "docs/"):]; !strings.Contains(read(t, readme), "("+name+")") {
			t.Errorf("the README does not list %s", name)
		}
	}
}

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}
