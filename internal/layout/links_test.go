package layout

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
)

var (
	relativeLink = regexp.MustCompile(`\]\(([^):#\s]*)(?:#([^)]*))?\)`)
	codeBlock    = regexp.MustCompile("(?s)```.*?```")
	heading      = regexp.MustCompile(`(?m)^#+ +(.*)$`)
	notInAnchor  = regexp.MustCompile(`[^\pL\pN _-]`)
)

func TestManualIsWhollyLinked(t *testing.T) {
	pages, err := filepath.Glob(root + "/docs/*/*.md")
	if err != nil || len(pages) == 0 {
		t.Fatalf("found no pages: %v", err)
	}
	pages = append(pages, root+"/docs/contributing.md", root+"/docs/performance.md")
	readme := root + "/README.md"
	for _, page := range append(pages, readme, root+"/CHANGELOG.md") {
		name := strings.TrimPrefix(page, root+"/")
		for _, link := range relativeLink.FindAllStringSubmatch(prose(read(t, page)), -1) {
			target, anchor := page, link[2]
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(page), link[1])
			}
			if _, err := os.Stat(target); err != nil {
				t.Errorf("%s links to %s, which does not exist", name, link[1])
			} else if anchor != "" && !slices.Contains(anchors(read(t, target)), anchor) {
				t.Errorf("%s links to %s#%s, and that page has no such heading", name, link[1], anchor)
			}
		}
	}
	for _, page := range pages {
		if name := page[strings.LastIndex(page, "docs/"):]; !strings.Contains(read(t, readme), "("+name+")") {
			t.Errorf("the README does not list %s", name)
		}
	}
}

func TestAnchorsAreSpelledAsOnGitHub(t *testing.T) {
	page := "# An app's `token_sha256`, re-used\n```sh\n# a comment\n```\n## Limits\n### Limits\n"
	want := []string{"an-apps-token_sha256-re-used", "limits", "limits-1"}
	if got := anchors(page); !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

// anchors returns the fragments that lead to a page's headings. A heading that comes again gets a number.
func anchors(page string) (all []string) {
	seen := map[string]int{}
	for _, match := range heading.FindAllStringSubmatch(prose(page), -1) {
		anchor := strings.ReplaceAll(notInAnchor.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-")
		if n := seen[anchor]; n > 0 {
			all = append(all, anchor+"-"+strconv.Itoa(n))
		} else {
			all = append(all, anchor)
		}
		seen[anchor]++
	}
	return all
}

// prose drops a page's code blocks, in which a comment looks like a heading.
func prose(page string) string { return codeBlock.ReplaceAllString(page, "") }

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}
