package nomad

import (
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"nomad-bridge-cni/test/lab"
)

func TestDocsShowTheJobFiles(t *testing.T) {
	read := func(path string) string {
		data, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		return string(data)
	}
	files, _ := filepath.Glob("jobs/*.nomad.hcl")
	if len(files) == 0 {
		t.Fatal("there are no job files")
	}
	unshown := map[string]string{}
	for _, file := range files {
		unshown[read(file)] = file
	}
	isJob := regexp.MustCompile(`(?m)^job "`)
	for _, block := range regexp.MustCompile("(?ms)^```\\w*\n(.*?)^```$").FindAllStringSubmatch(read(filepath.Join(lab.Root(), "docs", "nomad.md")), -1) {
		if isJob.MatchString(block[1]) && unshown[block[1]] == "" {
			t.Errorf("docs/nomad.md shows a job that is not in test/nomad/jobs:\n%s", block[1])
		}
		delete(unshown, block[1])
	}
	for _, file := range unshown {
		t.Errorf("docs/nomad.md does not show %s as it is", file)
	}
}
