// Command fetch is a client with Go's own resolver, for tests to copy into containers. It prints the page at a URL.
//
// With a pause after the URL, it fetches the page again and again until its input ends, each time over a new
// connection. It then prints one line for each request.
package main

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"time"
)

func main() {
	ctx, stop := context.WithTimeout(context.Background(), 5*time.Minute)
	defer stop()
	fmt.Println(fetch(os.Args[1]))
	if len(os.Args) < 3 {
		return
	}
	pause, err := time.ParseDuration(os.Args[2])
	if err != nil {
		panic(err)
	}
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		stop()
	}()
	for ctx.Err() == nil {
		time.Sleep(pause)
		fmt.Println(fetch(os.Args[1]))
	}
}

// fetch returns the page, or what went wrong after "FAILED".
func fetch(url string) string {
	page, err := get(url)
	if err != nil {
		return fmt.Sprint("FAILED at ", time.Now().Format(time.StampMilli), ": ", err)
	}
	return strings.TrimSpace(page)
}

func get(url string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 15*time.Second)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return "", err
	}
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	page, err := io.ReadAll(response.Body)
	if err == nil && (response.StatusCode != http.StatusOK || len(page) == 0) {
		err = fmt.Errorf("%s, with %d bytes", response.Status, len(page))
	}
	return string(page), err
}
