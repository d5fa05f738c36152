package local

import (
	"fmt"
	"strings"

	"github.com/hashicorp/go-sockaddr/template"
)

// Expand returns what a setting of Nomad's configuration stands for on this host now. The setting
// may be a go-sockaddr template, which must give one word, as it must for Nomad.
func Expand(setting string) (string, error) {
	text, err := template.Parse(setting)
	if err != nil {
		return "", err
	}
	words := strings.Fields(text)
	if len(words) != 1 {
		return "", fmt.Errorf("the template %.100q gives %d values, and not one", setting, len(words))
	}
	return words[0], nil
}
