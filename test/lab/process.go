package lab

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// Descendants returns a process and all below it, parents first.
func Descendants(pid int) []int {
	family := []int{pid}
	lists, _ := filepath.Glob("/proc/" + strconv.Itoa(pid) + "/task/*/children")
	for _, list := range lists {
		children, _ := os.ReadFile(list) // the thread may have ended
		for text := range strings.FieldsSeq(string(children)) {
			if child, err := strconv.Atoi(text); err == nil {
				family = append(family, Descendants(child)...)
			}
		}
	}
	return family
}
