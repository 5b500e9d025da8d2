# shellcheck shell=sh
# Makes root.tar and root.ext4: one Debian with the programs of the jobs, as an image and as a disk.
# shellcheck disable=SC2016
# The script that runs a job is in the file `run`.
mmdebstrap --quiet --variant=essential \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    --dpkgopt='path-exclude=/usr/share/man/*' \
    --include=python3-numpy,python3-pytest,nodejs,gcc,libc6-dev,git bookworm root
mkdir -p root/jobs/tree
install run root/jobs/run

cat >root/jobs/test_words.py <<'END'
import collections, json, pytest

@pytest.mark.parametrize("count", range(20))
def test_words_are_counted(count):
    counted = collections.Counter(["word"] * count)
    assert json.loads(json.dumps(counted)).get("word", 0) == count
END

cat >root/jobs/sort.c <<'END'
#include <stdio.h>
#include <stdlib.h>

static int compare(const void *a, const void *b) { return *(const int *)a - *(const int *)b; }

int main(void) {
    int numbers[1000];
    for (int i = 0; i < 1000; i++) numbers[i] = i * 7919 % 1000;
    qsort(numbers, 1000, sizeof *numbers, compare);
    return printf("%d\n", numbers[999]) < 0;
}
END

# Inode numbers and change times differ once the tree has been copied, and git must not mind.
chroot root sh -ec '
    cd /jobs/tree
    for folder in $(seq 100); do
        mkdir "$folder"
        for file in $(seq 100); do echo "$folder $file" >"$folder/$file.txt"; done
    done
    find . -type f -exec touch -d 2020-01-01 {} +
    git init --quiet --initial-branch main
    git config core.checkStat minimal
    git config core.trustCtime false
    git config gc.auto 0
    git add .
    git -c user.name=bench -c user.email=bench@localhost commit --quiet --message tree
    git gc --quiet'

tar --create --file root.tar --directory root .
PATH=$PATH:/usr/sbin
mke2fs -q -t ext4 -b 4096 -O ^has_journal -d root root.new 1G
resize2fs -M root.new
rm -r root
mv root.new root.ext4
