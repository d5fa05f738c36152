package textfile_test

import (
	"encoding/binary"
	"errors"
	"io/fs"
	"math/rand/v2"
	"os"
	"testing"
	"unicode/utf16"

	"nomad-bridge-cni/internal/linux/textfile"
)

func TestRead(t *testing.T) {
	path := t.TempDir() + "/file"
	if text, err := textfile.Read(path); len(text) > 0 || !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a missing file gave %q, %v", text, err)
	}
	for data, want := range map[string]string{
		"": "", "{": "{", "\ufeff": "", "\xff\xfe": "",
		"\ufeff\ufeffé\r\n": "é\r\n",
		"caf\xe9":           "caf\xe9",
		"\ufeffcaf\xe9":     "caf\xe9",
		"\xff\xfe\xe9\x00":  "é",
		"\xfe\xff\x00\xe9":  "é",
		"\xff\xfea\x00b":    "a\ufffd",
	} {
		if err := os.WriteFile(path, []byte(data), 0o600); err != nil {
			t.Fatal(err)
		}
		if got, err := textfile.Read(path); string(got) != want || err != nil {
			t.Errorf("%q: got %q, %v; want %q", data, got, err, want)
		}
	}
}

func TestEveryMarkedEncodingGivesTheSameText(t *testing.T) {
	random, alphabet := rand.New(rand.NewPCG(1, 2)), []rune("{}\" \r\naé€😀")
	for range 200 {
		runes := make([]rune, random.IntN(3000))
		for i := range runes {
			runes[i] = alphabet[random.IntN(len(alphabet))]
		}
		text := string(runes)
		var little, big []byte
		for _, unit := range utf16.Encode([]rune("\ufeff" + text)) {
			little, big = binary.LittleEndian.AppendUint16(little, unit), binary.BigEndian.AppendUint16(big, unit)
		}
		for _, data := range [][]byte{[]byte(text), []byte("\ufeff" + text), little, big} {
			if got := string(textfile.Decode(data)); got != text {
				t.Fatalf("%.40q: got %.40q, want %.40q", data, got, text)
			}
		}
	}
}
