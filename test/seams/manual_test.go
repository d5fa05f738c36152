package seams

import (
	"encoding/json"
	"io/fs"
	"os"
	"path"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/policy"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/services"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// These match as much of Markdown as the manual uses.
var (
	codeBlock  = regexp.MustCompile("(?ms)^ *```(\\w*)\n(.*?)^ *```$")
	inlineCode = regexp.MustCompile("`[^`\n]*`")
	link       = regexp.MustCompile(`\]\(([^)\s]+)\)`)
	heading    = regexp.MustCompile(`(?m)^#+ (.*)$`)
	// notInAnchor is what a heading loses when it becomes an anchor.
	notInAnchor = regexp.MustCompile(`[^\pL\pN _-]`)
)

var project = os.DirFS("../..")

func TestLinksResolve(t *testing.T) {
	for _, page := range filesMatching(t, "*.md", "docs/*.md", "docs/guides/*.md", "examples/*.md") {
		for _, target := range linksOf(t, page) {
			file, anchor, _ := strings.Cut(target, "#")
			if _, err := fs.Stat(project, file); err != nil {
				t.Errorf("%s links to %s, which does not exist", page, file)
			} else if anchor != "" && !slices.Contains(anchorsOf(t, file), anchor) {
				t.Errorf("%s links to %s, which has no heading for #%s", page, file, anchor)
			}
		}
	}
}

func TestIndexListsEveryPage(t *testing.T) {
	const index = "docs/README.md"
	listed := linksOf(t, index)
	for _, page := range filesMatching(t, "docs/*.md", "docs/guides/*.md") {
		if page != index && !slices.Contains(listed, page) {
			t.Errorf("%s does not list %s", index, page)
		}
	}
}

func TestGuidesShowValidFiles(t *testing.T) {
	schema := reconcile.Features{policy.Feature{}, cluster.Feature{}, services.Feature{}}.Schema()
	conflists, policies := 0, 0
	for _, page := range filesMatching(t, "docs/guides/*.md") {
		for _, text := range blocksOf(t, page, "json", "jsonc") {
			switch {
			case strings.Contains(text, `"cniVersion"`):
				conflists++
				file := conflist.Parse(schema, "shown.conflist", []byte(text))
				if file.Network == nil || !file.InForce() {
					t.Errorf("%s shows a faulty conflist: %+v", page, file.Faults)
				}
			case strings.Contains(text, `"version"`):
				policies++
				if _, err := spec.Parse(text); err != nil {
					t.Errorf("%s shows a faulty policy: %v", page, err)
				}
			case !json.Valid([]byte(text)):
				t.Errorf("%s shows faulty JSON:\n%s", page, text)
			}
		}
	}
	if conflists == 0 || policies == 0 {
		t.Errorf("found %d conflists and %d policies in the guides, want some of each", conflists, policies)
	}
}

// The tests in test/hosts run the files of examples/ on real Nomad clients.
func TestClusterGuideShowsTheExamplesFiles(t *testing.T) {
	const guide = "docs/guides/cluster.md"
	if !slices.Contains(blocksOf(t, guide, "hcl"), read(t, "examples/agent-acl.hcl")) {
		t.Errorf("%s does not show examples/agent-acl.hcl as it is", guide)
	}
	shipped := decode(t, read(t, "examples/mesh.conflist"))
	isShipped := func(text string) bool { return reflect.DeepEqual(decode(t, text), shipped) }
	if !slices.ContainsFunc(blocksOf(t, guide, "json"), isShipped) {
		t.Errorf("%s shows no conflist with the keys and values of examples/mesh.conflist", guide)
	}
}

// linksOf returns the targets of a page's relative links, as paths from the project's root with any anchor.
func linksOf(t *testing.T, page string) (targets []string) {
	t.Helper()
	prose := inlineCode.ReplaceAllString(withoutBlocks(t, page), "")
	for _, match := range link.FindAllStringSubmatch(prose, -1) {
		switch target := match[1]; {
		case strings.HasPrefix(target, "#"):
			targets = append(targets, page+target)
		case !strings.Contains(target, "://"):
			targets = append(targets, path.Join(path.Dir(page), target))
		}
	}
	return targets
}

func anchorsOf(t *testing.T, page string) (anchors []string) {
	t.Helper()
	for _, match := range heading.FindAllStringSubmatch(withoutBlocks(t, page), -1) {
		words := notInAnchor.ReplaceAllString(strings.ToLower(match[1]), "")
		anchors = append(anchors, strings.ReplaceAll(words, " ", "-"))
	}
	return anchors
}

// blocksOf returns a page's code blocks in these languages.
func blocksOf(t *testing.T, page string, languages ...string) (blocks []string) {
	t.Helper()
	for _, match := range codeBlock.FindAllStringSubmatch(read(t, page), -1) {
		if slices.Contains(languages, match[1]) {
			blocks = append(blocks, match[2])
		}
	}
	return blocks
}

func withoutBlocks(t *testing.T, page string) string {
	t.Helper()
	return codeBlock.ReplaceAllString(read(t, page), "")
}

func filesMatching(t *testing.T, patterns ...string) (files []string) {
	t.Helper()
	for _, pattern := range patterns {
		matches, err := fs.Glob(project, pattern)
		if err != nil || len(matches) == 0 {
			t.Fatalf("no file matches %s: %v", pattern, err)
		}
		files = append(files, matches...)
	}
	return files
}

func read(t *testing.T, file string) string {
	t.Helper()
	text, err := fs.ReadFile(project, file)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func decode(t *testing.T, text string) (value any) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		t.Fatal(err)
	}
	return value
}
